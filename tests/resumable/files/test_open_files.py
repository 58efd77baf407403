"""File objects across a checkpoint, and the patched functions' likeness to the real ones."""

import pytest


def test_text_files_that_are_being_iterated_keep_their_positions(job):
    cases = [
        ("utf-8", None),
        ("utf-8", ""),
        ("utf-8-sig", None),
        ("utf-16", None),
        ("latin-1", "\n"),
    ]
    text = "".join(f"{n} {'é' * (n % 50)}" + ("\n", "\r\n", "\r")[n % 3] for n in range(3000))
    names, set_up, rests = [], "", []
    rank = job.start()
    for n, (encoding, newline) in enumerate(cases):
        (job.folder / str(n)).write_bytes(text.encode(encoding))
        with open(job.folder / str(n), encoding=encoding, newline=newline) as file:
            lines = list(file)
        for count in (1, 777, len(lines) - 1, len(lines)):
            names.append(name := f"f{n}_{count}")
            line = f"{name} = open('{n}', encoding={encoding!r}, newline={newline!r})\n"
            set_up += line + f"next({name})\n" if count > 1 else ""
            rank.run(f"{line}for _ in range({count}): next({name})")
            rests.append(lines[count:])
    link = rank.save(1, *names)
    assert [rank.value(f"list({name})") for name in names] == rests
    rank = job.restore(link, set_up)
    assert [rank.value(f"list({name})") for name in names] == rests


def test_each_kind_of_file_object_has_a_reference_or_none(job):
    rank = job.start()
    rank.run("""
        text = open("a", "w", encoding="utf-16"); text.write("a")
        buffered, raw, direct = text.buffer, text.buffer.raw, io.FileIO("b", "w")
        null, out, given = open(os.devnull, "w"), sys.stdout, sys.stdin.buffer
        with open("a", "rb") as closed: pass
        nameless = tempfile.TemporaryFile()
    """)
    link = rank.save(1, "raw", "text", "buffered", "direct", "null", "out", "given", "closed")
    assert rank.value("[*map(files.reference_to, (nameless, io.BytesIO(), 3))]") == [None] * 3
    rank = job.restore(link)
    rank.run("""
        assert text.buffer is buffered and buffered.raw is raw and isinstance(raw, io.FileIO)
        assert out is sys.stdout and given is sys.stdin.buffer
        assert closed.closed and closed.name == "a" and type(closed) is io.BufferedReader
        null.write("x"); direct.write(b"b"); text.write("b"); text.close()
    """)
    assert job.tree() == {"a": "ab".encode("utf-16"), "b": b"b"}


def test_logging_handlers_go_on_where_they_were(job):
    set_up = """
        import logging, logging.handlers
        log = logging.getLogger()
        log.addHandler(logging.handlers.RotatingFileHandler("log", maxBytes=6, backupCount=2))
        log.addHandler(logging.FileHandler("late", "w", delay=True))
    """
    rank = job.start()
    rank.run(set_up)
    rank.run("for n in range(3): log.error(n)")
    link = rank.save(1)
    rank.run("for n in range(3, 7): log.error(n)")
    undisturbed = job.tree()
    job.restore(link, set_up).run("for n in range(3, 7): log.error(n)")
    assert job.tree() == undisturbed and len(undisturbed) == 4


def test_the_patched_functions_behave_like_the_real_ones(job):
    job.start().run("""
        import gc, mmap, pickle
        class Holder:
            opener, remove = open, os.remove
        Holder().opener(b"a", "w").write("closed when dropped")
        assert Path("a").read_text() == "closed when dropped"
        cycle = [open("b", "w")]; cycle[0].seek(0); cycle.append(cycle); del cycle; gc.collect()
        assert os.listdir(b".").count(b"a") == 1 and os.stat(path="a").st_size == 19
        assert all(isinstance(each, os.DirEntry) for each in os.scandir())
        assert all(pickle.loads(pickle.dumps(each)) is each for each in (open, os.stat, os.write))
        folder = os.open(".", os.O_RDONLY)
        os.rename(src="a", dst="c", src_dir_fd=folder, dst_dir_fd=folder)
        os.symlink("c", "link"); shutil.copy2("link", "copy", follow_symlinks=False)
        Holder().remove("c")
        for call in (open, os.mkdir, os.stat, os.listdir, os.chdir):
            try:
                call("no/such")
            except FileNotFoundError as error:
                assert str(error) == "[Errno 2] No such file or directory: 'no/such'"
        assert isinstance(mmap.mmap(-1, 10), mmap.mmap) and files.unrepeatable is None
    """)
    assert job.tree() == {"b": b"", "link": "c", "copy": "c"}


def test_a_forked_child_writes_when_live_and_not_in_a_replay(job):
    set_up = """
        if not (child := os.fork()):
            try:
                os.mkdir("out"); open("out/child", "x").write("set-up"); os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    """
    rank = job.start()
    rank.run(set_up)
    rank.run("open('out/child', 'a').write(', loop')")
    job.restore(rank.save(1), set_up)
    assert job.tree() == {"out": {"child": b"set-up, loop"}}


def test_a_file_that_native_code_holds_open_is_refused(job):
    rank = job.start()
    rank.run("import posix; ours = open('ours', 'w'); nameless = tempfile.TemporaryFile()")
    assert rank.value("files.refusal()") is None
    rank.run("native = posix.open('native', os.O_WRONLY | os.O_CREAT)")
    assert "native is open for writing through a library" in rank.value("files.refusal()")


@pytest.mark.slow
def test_output_that_was_sent_to_a_file_goes_on_there(job):
    set_up = "log = open('log', 'w'); os.dup2(log.fileno(), 1); print('set-up', flush=True)"
    rank = job.start()
    rank.run(set_up)
    link = rank.save(1, "log")
    rank.run("print('lost', flush=True)")
    job.restore(link, set_up).run("print('live', flush=True)")
    assert job.tree() == {"log": b"set-up\nlive\n"}
