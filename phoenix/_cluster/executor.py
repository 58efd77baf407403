"""`Cluster`: the user's side of a cluster. It pickles work, and posts it to the client's thread."""

import inspect
import operator
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

from phoenix._api.run import check_main
from phoenix._cluster import MANY_RUNS, ONE_RUN, launchers, payloads, programs
from phoenix._cluster.client import Run
from phoenix._cluster.display import PeerInfo, as_html
from phoenix._cluster.manager import STOPPING_S, ClusterManager
from phoenix._cluster.mapping import map_tasks
from phoenix._cluster.task_sender import TaskSender
from phoenix._codec.fingerprint import describe
from phoenix._tags import stored_as

P = ParamSpec("P")
T = TypeVar("T")

_SHOWN_ARGUMENTS_BYTES = 1 << 20


class _TaskDescription:
    """Names a task for an error. The arguments are unpickled only if that is needed."""

    def __init__(self, name: str, arguments: payloads.Payload) -> None:
        self._name, self._arguments = name, arguments

    def __str__(self) -> str:
        shown = "..."
        if len(self._arguments) <= _SHOWN_ARGUMENTS_BYTES:
            with suppress(Exception):
                shown = ", ".join(map(describe, payloads.loads(self._arguments)))
        return f"the task {self._name}({shown})"


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = (
            function.args[0] if function.args[:1] and callable(function.args[0]) else function.func
        )
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _checked_size(peers: object) -> int:
    if isinstance(peers, bool) or not hasattr(peers, "__index__"):
        raise TypeError(f"the number of peers must be an int, not {peers!r:.60}")
    if (size := operator.index(peers)) < 1:
        raise ValueError(f"a cluster needs at least 1 peer, not {size}")
    return size


def _start(peers: int | None, options: Mapping[str, Any], kind: str) -> TaskSender:
    launchers.check_options(options, kind)
    return TaskSender(
        ClusterManager(None if peers is None else _checked_size(peers), options, kind)
    )


def _run(
    sender: TaskSender, main: Callable[..., Any], args: tuple[object, ...], class_names: set[str]
) -> Any:
    """Return a run's result, or raise its error once the run has been undone."""
    manager = sender.manager
    program = programs.dump_program(main, args, programs.import_path(), class_names)
    run = Run(next(sender.numbers), name_of(main), program, Future())
    try:
        manager.io.post(partial(manager.client.runs.append, run))
        return sender.wait_for(run.future, "run")
    except BaseException:
        if not run.future.done():
            manager.io.post(partial(manager.interrupt_run, run))
        if threading.current_thread() is not manager.io.thread:
            run.is_over.wait(2 * STOPPING_S)
        raise


def run_on_new_peers(
    main: Callable[..., Any],
    args: tuple[object, ...],
    peers: int | None,
    options: Mapping[str, Any],
) -> Any:
    """Do what `phoenix.run` does when it is given `peers`."""
    sender = _start(peers, options, ONE_RUN)
    try:
        return _run(sender, main, args, set())
    finally:
        sender.shut_down(wait=True)


@stored_as("phoenix.cluster:Cluster")
class Cluster(Executor):
    """Peers that this process starts and gives work to, as tasks or as whole Phoenix programs.

    `peers` defaults to the usable cores, or to the slots of `hosts`. The options are the flags of
    `phoenix-run`, as in `hosts="a:2,b:4"` or `job_file="job.json"`. This returns when the peers are
    ready for work.
    """

    def __init__(self, peers: int | None = None, **options: Any) -> None:
        self._sender = _start(peers, options, MANY_RUNS)
        self._class_names: set[str] = set()
        self._setup: tuple[list[str], int] = [], 0  # the last `sys.path`, and its set-up

    @property
    def job_file(self) -> str:
        """The path to give to `phoenix-run --join`, `phoenix status` and `phoenix top`."""
        return str(self._sender.manager.job_file)

    @property
    def peers(self) -> list[PeerInfo]:
        """The present peers, oldest first. Each has an `id`, a `host` and a `pid`."""
        return [peer for peer, _ in self._sender.ask(self._sender.manager.describe)]

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have some peer call `fn(*args, **kwargs)`. On return, the arguments may be changed."""
        return self._submitter(partial(fn, **kwargs) if kwargs else fn, "submit")(args)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in `map`, with each call a task. Short tasks are batched by themselves.

        With `buffersize`, only that many tasks are submitted ahead of the results that you take.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        group, sender = object(), self._sender
        submit, calls = self._submitter(fn, "map", group), zip(*iterables, strict=False)

        def interrupt(_: object) -> None:
            """Go by the group, since Ctrl-C may have come before a future was noted."""
            sender.interrupt(lambda task: task.content.group is group)

        return map_tasks(submit, interrupt, calls, timeout, buffersize)

    def run(self, main: Callable[..., Awaitable[T]], /, *args: object, **kwargs: object) -> T:
        """Run `main(*args, **kwargs)` on every peer, and return the oldest peer's result.

        Stores last from run to run, and so does a matrix that a run returns. A run that raises or
        is interrupted leaves them as they were.
        """
        check_main(main)
        self._sender.begin_call("run")
        result: T = _run(
            self._sender, partial(main, **kwargs) if kwargs else main, args, self._class_names
        )
        return result

    def scale(self, peers: int) -> None:
        """Start or dismiss peers until there are `peers`, and return when that is so."""
        size, manager, done = _checked_size(peers), self._sender.manager, Future[None]()
        self._sender.begin_call("scale")
        manager.io.post(partial(manager.scale, size, done))
        self._sender.wait_for(done, "scale")

    def interrupt(self) -> None:
        """Cancel every task that has not ended, even those that are running."""
        self._sender.ask(partial(self._sender.manager.interrupt_tasks, lambda task: True))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the peers once the work that was submitted is done."""
        if cancel_futures:
            self._sender.interrupt(lambda task: not task.has_started)
        self._sender.shut_down(wait=wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._sender.kill()
        else:
            self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster can be used only in the process that made it")

    def __repr__(self) -> str:
        return f"<{self._title(len(self.peers))}>"

    def _repr_html_(self) -> str:
        peers = self._sender.ask(self._sender.manager.describe)
        return as_html(self._title(len(peers)), self.job_file, peers)

    def _title(self, peers: int) -> str:
        if self._sender.is_shut_down:
            return "Cluster, shut down"
        return f"Cluster of {peers} peer{'s' * (peers != 1)}"

    def _submitter(
        self, fn: object, call: str, group: object = None
    ) -> Callable[[tuple[Any, ...]], Future[Any]]:
        """Pickle `fn` once, and return a function that submits it with some arguments."""
        if not callable(fn):
            raise TypeError(f"{call} takes a function first, not {fn!r:.60}")
        if inspect.iscoroutinefunction(fn):
            raise TypeError(f"{call} takes a plain function; give an async one to cluster.run")
        sender, name = self._sender, name_of(fn)
        sender.begin_call(call)
        if self._setup[0] != sys.path:
            self._setup = (
                list(sys.path),
                sender.add_setup(partial(programs.extend_path, programs.import_path())),
            )
        function, setup = payloads.dumps(fn, f"the function {name}"), self._setup[1]

        def submit(args: tuple[Any, ...]) -> Future[Any]:
            if sender.is_shut_down:
                sender.begin_call(call)
            arguments = payloads.dumps(args, f"an argument of {name}")
            return sender.send(
                name, setup, (function, arguments), _TaskDescription(name, arguments), group
            )

        return submit
