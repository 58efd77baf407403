"""The coordinator of `phoenix rehearse`, which compares a run with its own restore.

It takes a checkpoint as soon as the ranks are in their loop, runs a few more iterations, and has
each rank describe its variables and files. Then it restores the checkpoint, runs each rank for as
many iterations as before, and compares.
"""

from dataclasses import dataclass
from typing import Any

from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.coordinator import (
    PrintLines,
    RankCoordinator,
    RanksRecord,
    Steps,
)
from phoenix._resumable.supervision.cut_search import StallWatch

_ITERATIONS = 3
_LARGEST_SHOWN, _DIFFERENCES_SHOWN = 8, 5


@dataclass
class _Trial:
    """The iterations after the checkpoint: how many each rank ran, and what it had then."""

    stops: list[int]
    descriptions: list[r.RankDescription]


class Rehearsal(RankCoordinator):
    """Takes the place of the usual coordinator, and prints its findings."""

    def __init__(self, size: int, *, roll_back_phases: int) -> None:
        super().__init__(size, RanksRecord(), recovers=False, roll_back_phases=roll_back_phases)
        self._original: _Trial | None = None
        self._has_run_through = False

    @property
    def has_news(self) -> bool:
        return False  # so the job itself takes no checkpoint

    def _run(self) -> Steps[None]:
        if self._original is not None:
            yield from self._compare_restore(self._original)
        elif (reports := (yield from self._next_cut())) is not None:
            yield from self._save_and_go_on(reports)
        elif self._has_run_through:
            cause = "the program has no loop in which a checkpoint can be taken"
            yield from self._end(1, f"{cause}, so after a crash it would start again")
        else:
            # No loop was long enough. The ranks have noted their longest, and now stop in that.
            self._has_run_through = True
            self._print("No loop lasts long enough to be picked, so the longest is tried.")

    def _save_and_go_on(self, reports: list[r.RankReport]) -> Steps[None]:
        before = reports
        for answer in (yield from self._ask(r.SaveRank(1, 0))):
            if isinstance(answer, r.SaveRefused):
                yield from self._end(1, answer.warning)
        self.record.number = self.record.links = 1
        self._tell(r.CommitLink(1, 0, 0))
        self._print(*_summary((yield from self._describe())))
        for _ in range(_ITERATIONS):
            if any(each.state == r.HELD for each in reports):
                break
            self._release(list(range(self._size)))
            if (later := (yield from self._next_cut())) is None:
                yield from self._end(1, "the loop ended too soon; give it more iterations")
            reports = later or reports
        stops = [now.stops - then.stops for now, then in zip(reports, before, strict=True)]
        self._original = _Trial(stops, (yield from self._describe()))

    def _compare_restore(self, original: _Trial) -> Steps[None]:
        watch = StallWatch()
        # The release after the jump has begun each rank's first iteration.
        goals = [
            each.stops + count for each, count in zip(self._at_jump, original.stops, strict=True)
        ]
        while True:
            reports = yield from self._survey(watch)
            stopped = [
                rank for rank, each in enumerate(reports) if each.state in (r.PAUSED, r.HELD)
            ]
            behind = [rank for rank in stopped if reports[rank].stops < goals[rank]]
            if not behind and watch.is_cut(with_open_collectives=True):
                break
            if any(each.state in (r.FINISHED, r.EXITED) for each in reports):
                yield from self._end(
                    1, "after the restore, the loop ended sooner than it had before"
                )
            self._release(behind or watch.ranks_to_release())
            yield from self._check_for_end(reports, watch)
            yield from self._sleep_after(reports)
        differences = _differences(original.descriptions, (yield from self._describe()))
        iterations = f"{max(original.stops)} iterations"
        if not differences:
            self._print(f"After {iterations}, the restored run has the same variables and files.")
            yield from self._end(0)
        self._print(
            f"After {iterations}, the restored run differs:", *differences[:_DIFFERENCES_SHOWN]
        )
        yield from self._end(
            1,
            f"the first difference is in {differences[0].strip()}; unless it depends on the order "
            "in which ranks match wildcards, use a shared file pointer (as Write_shared does) or "
            "get their turn in mpi4py.util.sync, a library holds state that is not saved, so keep "
            "that state in a variable",
        )

    def _next_cut(self) -> Steps[list[r.RankReport] | None]:
        """Wait until all ranks have stopped. Returns None if they finish instead."""
        watch = StallWatch()
        while True:
            reports = yield from self._survey(watch)
            if watch.is_cut():
                return reports
            if all(each.state in (r.EXITED, r.ABSENT) for each in reports):
                return None
            for each in reports:
                if each.refusal:
                    yield from self._end(1, each.refusal)
            self._release(watch.ranks_to_release())
            yield from self._check_for_end(reports, watch)
            yield from self._sleep_after(reports)

    def _describe(self) -> Steps[list[r.RankDescription]]:
        yield from self._ask(r.DescribeRank(only_flush=True))
        return (yield from self._ask(r.DescribeRank(only_flush=False)))

    def _print(self, *lines: str) -> None:
        self._effects.append(PrintLines(list(lines)))


def _summary(descriptions: list[r.RankDescription]) -> list[str]:
    """Say which loop was picked and what is saved, once for all the ranks in each loop."""
    by_loop: dict[str, list[int]] = {}
    for rank, each in enumerate(descriptions):
        by_loop.setdefault(each.where, []).append(rank)
    lines = []
    for where, ranks in by_loop.items():
        rank = max(ranks, key=lambda rank: descriptions[rank].total_bytes)
        shown = descriptions[rank]
        who = "" if len(by_loop) == 1 else f" of rank{'s' * (len(ranks) > 1)} {_listed(ranks)}"
        lines.append(f"Checkpoints{who} are taken in the loop at {where}.")
        lines.append(f"Saved, for rank {rank}: {_size(shown.total_bytes)}, in these variables:")
        names = sorted(shown.sizes, key=lambda name: -shown.sizes[name])
        lines += [f"  {_size(shown.sizes[name]):>10}  {name}" for name in names[:_LARGEST_SHOWN]]
        if smaller := names[_LARGEST_SHOWN:]:
            bare = dict.fromkeys(name.split()[0] for name in smaller)
            lines.append(f"  {'smaller':>10}  {_listed(list(bare))}")
        rebuilt = sorted({name for each in ranks for name in descriptions[each].rebuilt})
        lines.append(f"Rebuilt by running the set-up again: {_listed(rebuilt) or 'nothing'}.")
    return lines


def _differences(before: list[r.RankDescription], after: list[r.RankDescription]) -> list[str]:
    """List what differs, variables first. An empty digest is of something that is not compared."""
    found = []
    for rank, (one, other) in enumerate(zip(before, after, strict=True)):
        if one.where != other.where:
            found.append(f"  the loop that rank {rank} is in")
        found += [
            f"  {name} on rank {rank}"
            for name, digest in one.digests.items()
            if digest and other.digests.get(name) not in ("", digest)
        ]
    one_tree, other_tree = before[0].files, after[0].files
    paths = sorted(one_tree.keys() | other_tree.keys())
    return found + [
        f"  the file {each}" for each in paths if one_tree.get(each) != other_tree.get(each)
    ]


def _listed(items: list[Any]) -> str:
    return ", ".join(map(str, items))


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
