"""Runs `main` on a peer, beside the runtime's own tasks, and then takes the peer's leave."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import trio

from phoenix._protocol import messages as m
from phoenix._runtime.current import PEER
from phoenix._runtime.failure import is_cancellation, sole_cause
from phoenix._transport.frame import DATA

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer


class Runner:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._scope = trio.CancelScope()

    async def run(self, main: Callable[[], Awaitable[Any]]) -> None:
        peer = self._peer
        token = PEER.set(peer)
        try:
            async with trio.open_nursery() as helpers:
                for helper in (peer.watch.tick, peer.watch.report_rest, peer.saver.run):
                    helpers.start_soon(helper)
                if not peer.is_member:
                    helpers.start_soon(peer.joiner.keep_in_touch)
                await self._run_main(main)
                await self._say_farewell()
                helpers.cancel_scope.cancel()
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            peer.life.fail(sole_cause(raised))
        finally:
            peer.is_stopping = True
            PEER.reset(token)

    def stop(self) -> None:
        self._peer.is_stopping = True
        self._scope.cancel()

    async def _run_main(self, main: Callable[[], Awaitable[Any]]) -> None:
        try:
            with self._scope:
                # In a task of its own, so that the watch can tell the program's tasks from ours.
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._live, main, name="main")
        except (Exception, SystemExit, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            self._peer.fail(sole_cause(raised))

    async def _live(self, main: Callable[[], Awaitable[Any]]) -> None:
        peer = self._peer

        def may_start() -> bool:
            return peer.active or (peer.is_replaying if peer.is_member else peer.joiner.has_history)

        await peer.waiting.until(may_start, None, safe=False)
        peer.main_task = trio.lowlevel.current_task()
        try:
            peer.result = await main()
        except (SystemExit, BaseExceptionGroup) as raised:
            error = sole_cause(raised)
            if not isinstance(error, SystemExit) or error.code not in (0, None):
                raise
            peer.exit = error
        peer.has_returned = True
        with peer.lock:
            peer.observer.parting()
        await peer.calls.enter(m.Signature(m.RETURN, b"", ""))
        peer.calls.resting_task = peer.main_task
        await peer.waiting.until(lambda: False, "has returned from main")

    async def _say_farewell(self) -> None:
        peer = self._peer

        def is_clear() -> bool:
            return peer.ending is not None or not (peer.active and peer.post.router.fenced)

        await peer.waiting.until(is_clear, None, safe=False)
        with peer.lock:
            if peer.ending is None:
                peer.observer.parting()
                receivers = list(peer.post.router.sent) if peer.active else []
                for receiver in receivers:
                    peer.control.tell(receiver, m.Flush(), DATA)
                peer.control.request(m.Farewell(receivers))
        await peer.waiting.until(lambda: peer.ending is not None, None, safe=False)
