"""`PendingArray`: the result of `a @ vector` or `a[3]`, which becomes an array when awaited."""

from collections.abc import Generator
from typing import Any, NoReturn

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg._expressions.array_products import times_array
from phoenix.linalg._expressions.evaluation import Evaluation
from phoenix.linalg._expressions.graph import Node, flattened, unflattened
from phoenix.linalg._expressions.reminders import Reminder

_EXAMPLES = {
    "index": "`await a[i, j]`",
    "left": "`await (x @ a)`",
    "right": "`await (a @ x)`",
}


@stored_as("phoenix.linalg.expressions:PendingArray")
class PendingArray:
    """An array or a number that is yet to be computed from a matrix. Await it to get it.

    `how` is "index", "left" or "right". `argument` is the index to apply to the collected `node`,
    or the array by which to multiply `node` from that side.
    """

    def __init__(self, node: Node, how: str, argument: Any) -> None:
        self._node, self._how, self._argument = node, how, argument
        self._reminder = Reminder(
            f"an array from a matrix was never awaited, so it was not computed; write "
            f"{_EXAMPLES[how]}"
        )

    def __repr__(self) -> str:
        return f"<PendingArray, to be awaited as in {_EXAMPLES[self._how]}>"

    def __await__(self) -> Generator[Any, None, Any]:
        self._reminder.dismiss()
        return self.compute().__await__()

    @hooks.operation
    async def compute(self) -> Any:
        """Compute the array on every peer, as `await` does. This is a job-wide call."""
        self._reminder.dismiss()
        if self._how != "index":
            return await times_array(self._node, self._argument, on_left=self._how == "left")
        with Evaluation() as evaluation:
            array = await evaluation.array(self._node)
        return array[tuple(0 if is_removed else slice(None) for is_removed in self._argument)]

    def __getstate__(self) -> dict[str, Any]:
        self._reminder.dismiss()
        return {"graph": flattened(self._node), "how": self._how, "argument": self._argument}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._node, self._reminder = unflattened(state["graph"]), Reminder(None)
        self._how, self._argument = state["how"], state["argument"]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._reminder.dismiss()
        raise TypeError(
            f"this array has not been computed yet; await it first, as in {_EXAMPLES[self._how]}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a PendingArray has no attribute {name!r}; await it first, as in `(await a[0]).{name}`"
        )

    __array__ = __array_ufunc__ = __bool__ = __float__ = __complex__ = __int__ = _refuse
    __iter__ = __len__ = __getitem__ = __setitem__ = __neg__ = __pos__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    __hash__ = object.__hash__
