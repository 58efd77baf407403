"""Spreads the news of a failed collective, so that no rank is left waiting for it.

An error in a `Rank` ends all of `run_ranks`. An MPI program may catch the error and go on, so its
ranks must tell each other. A *mismatch* means that ranks called different collectives, and any rank
may be the one to find it. The rules are:

- A rank whose collective fails tells every member, and ignores what still comes for it.
- A mismatch fails that collective on every rank that has not finished it. Any other error fails it
  only where it then stalls, since the error may have come after the failed rank had done its part.
- A stalled rank sends its signature to its two neighbours. This finds a mismatch in which no rank
  sends anything.
- A mismatch that all ranks have got past is raised at the end of the next collective.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

from phoenix._comm.blocking.api import ApiBinding
from phoenix._comm.collectives.channel import Envelope
from phoenix._comm.endpoint import Context
from phoenix.errors import MismatchError

_Context: TypeAlias = Context[Any, int]
_Failure: TypeAlias = tuple[int, str]  # an error's code and text

# The kinds of `FailureNotice`.
_STALLED: Final = 0  # The source has stalled in the collective, and shows what it called.
_FAILED: Final = 1  # The collective has raised an error on the source.
_MISMATCHED: Final = 2  # The source has found a mismatch in a collective that it is not running.


class FailureNotice(NamedTuple):
    """News about one collective. It travels as a plain tuple."""

    kind: int
    collective: int  # its number on the communicator
    source: int
    signature: str = ""  # in a _STALLED notice
    code: int = 0  # the error's code and text, in the other two
    text: str = ""


class RunningCollective(Protocol):
    """What the driver needs of a collective that has begun and not ended."""

    def interrupt(self, error: BaseException) -> None: ...

    def on_written(self) -> None:
        """Resume the collective if the send or the posted buffer that it waits for is complete."""

    def on_idle(self) -> bool:
        """Handle a spell without frames. Return True if only another rank can end the wait."""


class CollectiveFailures:
    """Knows which of one rank's collectives are running or have failed. Callers hold the lock."""

    def __init__(
        self, api: ApiBinding, send: Callable[[_Context, int, FailureNotice], None]
    ) -> None:
        """`send` sends a notice to a rank of the communicator."""
        # By context id and number. A collective adds itself when it begins, and `ended` removes it.
        self.running: dict[tuple[int, int], RunningCollective] = {}
        # By context id and then number: the collectives that are known to have failed somewhere.
        self.failed: dict[int, dict[int, _Failure]] = {}
        # By context id: the number and the text of a mismatch that no rank has raised yet.
        self.unraised: dict[int, tuple[int, str]] = {}
        self._api = api
        self._send = send

    # Messages from other ranks.

    def deliver(self, context: _Context, envelope: Envelope) -> None:
        """Pass on a collective's message, and act on any mismatch that it reveals."""
        number = envelope.collective
        if self.failed and self._failure(context, number) and self.is_over(context, number):
            return
        try:
            context.collectives.deliver(envelope)
        except MismatchError as error:
            self._on_mismatch(context, number, str(error))

    def on_notice(self, context: _Context, notice: FailureNotice) -> None:
        number, log = notice.collective, context.collectives
        if notice.kind == _STALLED:
            theirs = notice.signature
            if log.recent.get(number, theirs) != theirs and not self._failure(context, number):
                error = log.stray_error(number, notice.source, theirs)
                self._on_mismatch(context, number, str(error))
            return
        if notice.kind == _MISMATCHED and self.is_over(context, number):
            return
        self._failures_of(context).setdefault(number, (notice.code, notice.text))
        unraised = self.unraised.get(context.id)
        if notice.kind == _FAILED and unraised is not None and unraised[0] == number:
            del self.unraised[context.id]
        running = self.running.get((context.id, number))
        if notice.code == self._api.mismatch_code and running is not None:
            running.interrupt(self._api.make_error(notice.code, notice.text))

    # This rank's collectives.

    def known_error(self, context: _Context, number: int, only_mismatch: bool) -> Exception | None:
        """Return the error with which collective `number` is known to have failed, or None.

        With `only_mismatch`, an error counts only if it is that ranks called different collectives.
        """
        failure = self._failure(context, number)
        if failure is None or (only_mismatch and failure[0] != self._api.mismatch_code):
            return None
        return self._api.make_error(*failure)

    def is_over(self, context: _Context, number: int) -> bool:
        return number < context.collectives.count and (context.id, number) not in self.running

    def stalled(self, context: _Context, number: int, signature: str) -> None:
        """Tell the two neighbouring ranks what this rank called, in case their calls differ."""
        for rank in {(context.rank + 1) % context.size, (context.rank - 1) % context.size}:
            self._send(context, rank, FailureNotice(_STALLED, number, context.rank, signature))

    def ended(
        self, context: _Context, number: int, error: BaseException | None, tell_others: bool
    ) -> BaseException | None:
        """Note the end of a collective, and return the error that its caller must get, if any."""
        del self.running[context.id, number]
        if error is None:
            if context.id not in self.unraised:
                return None
            return self._api.make_error(self._api.mismatch_code, self.unraised.pop(context.id)[1])
        if isinstance(error, MismatchError):
            error = self._api.make_error(self._api.mismatch_code, str(error))
        context.collectives.abandon(number)
        if tell_others:
            self._tell_all(context, _FAILED, number, self._explain(context.rank, error))
        return error

    def _on_mismatch(self, context: _Context, number: int, text: str) -> None:
        if (running := self.running.get((context.id, number))) is not None:
            running.interrupt(self._api.make_error(self._api.mismatch_code, text))
        else:
            self.unraised.setdefault(context.id, (number, text))
            self._tell_all(context, _MISMATCHED, number, (self._api.mismatch_code, text))

    def _tell_all(self, context: _Context, kind: int, number: int, failure: _Failure) -> None:
        self._failures_of(context)[number] = failure
        for rank in range(context.size):
            if rank != context.rank:
                self._send(context, rank, FailureNotice(kind, number, context.rank, "", *failure))

    def _failures_of(self, context: _Context) -> dict[int, _Failure]:
        """Return the communicator's entry in `failed`, which is dropped along with `context`."""
        if context.id not in self.failed:
            self.failed[context.id] = {}
            weakref.finalize(context, self.failed.pop, context.id, None).atexit = False
        return self.failed[context.id]

    def _failure(self, context: _Context, number: int) -> _Failure | None:
        return self.failed.get(context.id, {}).get(number)

    def _explain(self, rank: int, error: BaseException) -> _Failure:
        """Return the error code and text for the other ranks to raise, after `error` on `rank`."""
        failed = f"the collective failed on rank {rank}"
        if (split := self._api.split_error(error)) is None:
            return self._api.other_code, f"{failed} with {error!r:.300}"
        code, text = split
        is_explained = text.startswith(("the collective failed", "ranks disagree"))
        return code, text if is_explained else f"{failed}: {text}"
