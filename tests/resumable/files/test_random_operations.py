"""Random file operations, with kills and restores, against a run that Phoenix does not touch."""

import pickle
import random
from contextlib import suppress

import pytest

from phoenix._resumable.files.rank_files import ROLL_BACK_PHASES
from tests.resumable.files.ranks import PretendJob, tree

PATHS = ["a", "b", "c", "d", "e", "d/a", "d/b", "d/e", "e/a", "d/e/a", "../outside/a"]
HELD = ["f", "g"]
# Each is an expression, whose value or error must be the same in every run.
OPERATIONS = [
    "Path({p!r}).write_text({text!r})",
    "open({p!r}, 'a').write({text!r})",
    "open({p!r}, 'a').write({text!r})",
    "open({p!r}, 'x').write({text!r})",
    "open({p!r}, 'r+').write({text!r})",
    "Path({p!r}).read_bytes()",
    "os.truncate({p!r}, {n})",
    "os.remove({p!r})",
    "os.mkdir({p!r})",
    "os.chmod({p!r}, 0o700 + {n})",
    "os.stat({p!r}).st_mode",
    "os.makedirs({p!r}, exist_ok=True)",
    "os.rmdir({p!r})",
    "shutil.rmtree({p!r}, ignore_errors=True)",
    "os.replace({p!r}, {q!r})",
    "os.replace({p!r}, {q!r})",
    "shutil.copyfile({p!r}, {q!r})",
    "os.symlink({name!r}, {q!r})",
    "sorted(os.listdir({p!r}))",
    "os.path.isfile({p!r}) and os.path.getsize({p!r})",
    "[{f}.close(), {f} := open({p!r}, {mode!r})][0]",
    "[{f}.close(), {f} := open({p!r}, {mode!r})][0]",
    "put({f}, {text!r})",
    "put({f}, {text!r})",
    "put({f}, {text!r})",
    "{f}.closed or {f}.seek({n})",
    "{f}.closed or {f}.truncate({n})",
]
PRELUDE = """
    f = g = open(os.devnull, "w")
    f.close()
    def put(file, text):
        return file.closed or file.write(text.encode() if "b" in file.mode else text)
    def attempt(source):
        try:
            return eval(compile(source, "solver.py", "eval"), globals())
        except OSError:
            return "failed"
    def die_after(calls):
        def count(frame, event, argument):
            nonlocal calls
            if getattr(argument, "__module__", None) == "posix" and (calls := calls - 1) < 0:
                os._exit(9)
        sys.setprofile(count)
"""
SET_UP_STEPS, STEPS = 15, 120
DIED = (EOFError, BrokenPipeError, pickle.UnpicklingError)


def draw_step(rng):
    if rng.random() < 0.08:
        return None  # a chance to take a checkpoint
    source = rng.choice(OPERATIONS).format(
        p=rng.choice(PATHS),
        q=rng.choice(PATHS),
        name=rng.choice("abd"),
        f=rng.choice(HELD),
        n=rng.randrange(12),
        mode=rng.choice(["w", "a", "wb", "ab", "r+b", "w+"]),
        text="".join(rng.choices("abcdefghij", k=rng.randrange(1, 9))),
    )
    return rng.randrange(2), source


def lay_out(base):
    job = PretendJob(base)
    (job.folder / "d").mkdir()
    (base / "outside").mkdir()
    for name in ("a", "b", "d/a", "../outside/a"):
        (job.folder / name).write_text(f"the user's {name}")
    return job


def flush(ranks, *names):
    for name in names:
        for rank in ranks:
            rank.run(f"{name}.closed or {name}.flush()")


def files_of(job):
    return job.tree(), tree(job.folder.parent / "outside")


def run_undisturbed(job, steps):
    job.launch(2)
    results = []
    for rank in job.ranks:
        rank.run(
            PRELUDE + "    sys.modules['phoenix._resumable.files.callers'].watch.is_off = True"
        )
    for step in steps:
        if not step:
            flush(job.ranks, *HELD)
        results.append(step and job.ranks[step[0]].value("attempt(step)", step=step[1]))
    flush(job.ranks, *HELD)
    job.kill()
    return results


def run_with_faults(job, steps, results, rng):
    kept, first_logs, faults = [], None, 4  # kept: (the number, the next step, the ranks' links)
    while True:
        del kept[rng.randrange(len(kept) + 1) if rng.random() < 0.3 else len(kept) :]
        number, start, links = kept[-1] if kept else (0, 0, ())
        with suppress(*DIED):
            if faults < 4 and rng.random() < 0.4:
                roll_back_half_way(job, links, rng)
        ranks = job.start(*links, count=2)
        before = files_of(job)
        for n, rank in enumerate(ranks):
            rank.run(PRELUDE)
            if links:
                rank.run("files.begin_replay(log)", log=first_logs[n])
                for step, result in zip(steps[:SET_UP_STEPS], results, strict=False):
                    if step[0] == n:
                        replayed = rank.value("attempt(step)", step=step[1])
                        assert replayed == result or step[1].startswith(("put", "f.", "g.")), step
                rank.jump(links[n])
        assert files_of(job) == before
        fatal = rng.randrange(start, len(steps) + 1) if faults else None
        faults -= 1
        with suppress(*DIED):
            for index, step in list(enumerate(steps))[start:]:
                if index == fatal:
                    rng.choice(ranks).run(f"die_after({rng.randrange(150)})")
                if step:
                    assert ranks[step[0]].value("attempt(step)", step=step[1]) == results[index]
                    continue
                number += 1
                is_abandoned = rng.random() < 0.2
                flush(ranks, "f")  # `save` flushes the other file, so the order is known
                saved = [rank.value(f"files.save({number})") for rank in ranks[: 2 - is_abandoned]]
                flush(ranks, "g")
                named = [
                    {v: each.value(f"files.reference_to({v})") for v in HELD} for each in ranks
                ]
                if is_abandoned or any(None in each.values() for each in named):
                    continue
                logs = [rank.value("files.take_log()") for rank in ranks]
                first_logs = first_logs if kept else logs
                links = [{"saved": s, "references": r} for s, r in zip(saved, named, strict=True)]
                kept = [*kept[-2:], (number, index + 1, links)]
                for rank in ranks:
                    rank.run(f"files.forget_before({kept[0][0]})")
            flush(ranks, *HELD)
            if faults < 0:
                return


def roll_back_half_way(job, links, rng):
    job.launch(2)
    job.ranks[0].run(PRELUDE + f"    die_after({rng.randrange(1200)})")
    for phase in range(ROLL_BACK_PHASES):
        for n, rank in enumerate(job.ranks):
            rank.run(f"files.roll_back(s, {phase})", s=links[n]["saved"] if links else None)


def files_seen_by(rank):
    look = """
        def look(folder):
            return {
                p.name: os.readlink(p) if p.is_symlink() else look(p) if p.is_dir()
                else p.read_bytes() for p in Path(folder).iterdir()
            }
    """
    rank.run(look)
    return rank.value("look('.'), look('../outside')")


@pytest.mark.parametrize("is_rehearsal", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 30))]
)
def test_the_files_come_out_as_in_an_undisturbed_run(tmp_path, seed, is_rehearsal):
    rng = random.Random(seed)
    steps = [draw_step(rng) for _ in range(STEPS)]
    steps = [step for n, step in enumerate(steps) if step or n > 2 * SET_UP_STEPS]
    plain, job = lay_out(tmp_path / "plain"), lay_out(tmp_path / "faulty")
    untouched = files_of(job)
    try:
        results = run_undisturbed(plain, steps)
        if is_rehearsal:
            job.settings["scratch"] = str(tmp_path / "scratch")
        run_with_faults(job, steps, results, rng)
        assert files_seen_by(job.ranks[0]) == files_of(plain)
        assert files_of(job) == (untouched if is_rehearsal else files_of(plain))
        job.finish()
        assert not list(tmp_path.rglob(".phoenix-undo-*"))
    finally:
        plain.kill()
        job.kill()
