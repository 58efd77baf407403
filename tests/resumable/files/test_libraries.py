"""Writes through libraries and commands."""

import pytest

from tests.resumable.files.ranks import tree

slow = pytest.mark.slow


def test_a_command_of_set_up_runs_once(job):
    set_up = """
        seen = [os.system("echo a >> runs"), subprocess.call("echo b >> runs; exit 3", shell=True)]
        seen.append(subprocess.check_output(["cat", "runs"], text=True))
        try:
            subprocess.run("echo c >> runs; false", shell=True, check=True)
        except subprocess.CalledProcessError as error:
            seen.append(error.returncode)
    """
    rank = job.start()
    rank.run(set_up)
    assert rank.value("seen, files.unrepeatable") == ([0, 3, "a\nb\n", 1], None)
    rank = job.restore(rank.save(1), set_up)
    assert rank.value("seen") == [0, 3, "a\nb\n", 1]
    rank.run("subprocess.Popen(['true']).wait()", filename="library.py")
    assert rank.value("files.unrepeatable") is None
    rank.run("subprocess.Popen(['true']).wait()")
    assert rank.value("files.unrepeatable").startswith("solver.py, line 1, started a process")


def test_a_librarys_temporary_files_are_real_in_a_replay(job):
    rank = job.start()
    rank.run("files.begin_replay(files.take_log())")
    library = """
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "source").write_text("code")
            assert subprocess.check_output(["cat", folder + "/source"]) == b"code"
    """
    rank.run(library, filename="library.py")


def test_a_rehearsal_changes_only_its_mirror(job, tmp_path):
    (job.folder / "log").write_text("real\n")
    job.settings["scratch"] = str(tmp_path / "scratch")
    job.start().run("""
        import sqlite3
        open("log", "a").write("rehearsed\\n")
        os.mkdir("out"); os.chdir("out"); os.symlink(os.path.abspath("../log"), "link")
        open("link", "a").write("through a link\\n")
        sqlite3.connect("db").execute("create table t (a)")
    """)
    assert [path.name for path in job.folder.iterdir()] == ["log"]
    assert job.tree() == {"log": b"real\n"}
    mirror = tree(f"{tmp_path}/scratch/files{job.folder}")
    assert mirror["log"] == b"real\nrehearsed\nthrough a link\n" and mirror["out"]["db"]


# For each library: the step that adds a row, and an expression for the number of rows.
NATIVE = {
    "sqlite3": (
        "c = sqlite3.connect('out'); c.execute('create table if not exists t (a)');"
        "c.execute('insert into t values (1)'); c.commit(); c.close()",
        "len([*sqlite3.connect('file:out?mode=ro', uri=True).execute('select * from t')])",
    ),
    "h5py": ("with h5py.File('out', 'a') as f: f[str(len(f))] = 1", "len(h5py.File('out'))"),
    "netCDF4": (
        "with netCDF4.Dataset('out', 'a' if os.path.exists('out') else 'w') as f:"
        " f.createDimension(f'd{len(f.dimensions)}', 1)",
        "len(netCDF4.Dataset('out').dimensions)",
    ),
    "tables": (
        "with tables.open_file('out', 'a') as f: f.create_array('/', f'a{len([*f.root])}', [1])",
        "len([*tables.open_file('out').root])",
    ),
    "numpy": (
        "m = numpy.memmap('out', mode='r+' if os.path.exists('out') else 'w+', shape=1);"
        "m[0] += 1; del m",
        "int(numpy.memmap('out', mode='r')[0])",
    ),
}


def import_or_skip(rank, module):
    try:
        rank.run(f"import {module}")
    except ImportError:
        pytest.skip(f"{module} is not installed")


@pytest.mark.parametrize(
    "library", [name if name == "sqlite3" else pytest.param(name, marks=slow) for name in NATIVE]
)
def test_a_native_writer_is_reported_and_never_appends_twice(job, library):
    step, count = NATIVE[library]
    rank = job.start()
    import_or_skip(rank, library)
    rank.run(step)
    assert rank.value("files.unrepeatable").startswith("solver.py, line 1, wrote out through ")
    assert rank.value("files.refusal()") is None
    link = rank.save(1)
    rank.run(step)
    rank = job.restore(link, f"import {library}\n{step}")
    rank.run(f"{step}\nfiles.unrepeatable = None")
    assert rank.value(f"{count}, files.unrepeatable") == (2, None)


# For each module, a step that writes something that depends on `n`.
WRITERS = {
    "numpy": "numpy.save('a', [n]); numpy.savez('z', [n]); numpy.savetxt(held, [n]);"
    "numpy.arange(n + 9).tofile(held); numpy.arange(n).tofile(f'raw{n}'); numpy.load('a.npy');"
    "held.seek(0); numpy.array([n]).tofile(held); held.seek(0, 2)",
    "pandas": "pandas.DataFrame({'a': [n]}).to_csv('t.csv', mode='a'); pandas.read_csv('t.csv')",
    "matplotlib.figure": "matplotlib.figure.Figure((n + 1, 1)).savefig('figure.png')",
    "gzip": "with gzip.GzipFile('a.gz', 'ab', mtime=0) as f: f.write(b'%d' % n)",
    "zarr": "zarr.open_array('z', mode='a', shape=9, chunks=2, dtype='i4')[n] += 1",
    "torch": "torch.save(torch.ones(n), 'model.pt'); torch.load('model.pt')",
}


@slow
@pytest.mark.parametrize("module", WRITERS)
def test_a_library_writes_the_same_bytes_after_a_restore(job, module):
    set_up = f"import {module}; held = open('held', 'wb'); n = 0\n{WRITERS[module]}"
    step = f"n = {{}}\n{WRITERS[module]}\nheld.flush()"
    rank = job.start()
    import_or_skip(rank, module)
    rank.run(set_up)
    rank.run(step.replace("{}", "1"))
    assert rank.value("files.refusal(), files.unrepeatable") == (None, None)
    link, at_checkpoint = rank.save(1, "held"), job.tree()
    rank.run(step.replace("{}", "2"))
    undisturbed = job.tree()
    rank = job.restore(link, set_up)
    assert job.tree() == at_checkpoint
    rank.run(step.replace("{}", "2"))
    assert job.tree().keys() == undisturbed.keys()
    assert job.tree() | {"z.npz": 0} == undisturbed | {"z.npz": 0}  # a zip file holds the time
