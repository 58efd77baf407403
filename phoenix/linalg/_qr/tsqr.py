"""TSQR, the communication-avoiding QR of a tall matrix, on which `qr` and `lstsq` are built.

The rows are cut into blocks, which are the *leaves* of a binary tree. In the sweep "up", each leaf
is factored by itself. Each inner node then factors the R of one child stacked on the R of the
other, so the R of the root is that of the whole matrix. The sweep "root" has one block, which does
with that R whatever the operation is for.

Q is the product of the reflectors of all the nodes. To multiply by Q, an operand goes from the root
back to the leaves, and the sweep "down" finishes the product at each leaf.

The tree depends only on the shapes and the dtype. So the rounding is the same whatever the layout,
the number of peers and their comings and goings.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg import _memory_check as capacity
from phoenix.linalg._bindings import Array
from phoenix.linalg._dataflow import task_action
from phoenix.linalg._qr import householder
from phoenix.linalg._qr.householder import Reflectors
from phoenix.linalg._qr.sweeps import LANES_PER_PEER, Blocks, Processed, Sweep, SweepFlow
from phoenix.linalg._tiles import LocalTiles

# A node of the tree: its first leaf, and the one after its last.
Node: TypeAlias = tuple[int, int]
# What a node passes to its parent. The first array is R, with the matching rows of Q^H B on its
# right if there are right-hand sides B. Each column is still to be scaled by its exponent in the
# second array. The third has the squared norms of the columns of the other rows of Q^H B.
Reduced: TypeAlias = tuple[Array, Array, Array]

_TREE_PRIORITY = (1,)
# How many arrays of the size of R may exist at once, while it is merged or decomposed.
_COPIES_OF_R = 4


def cut_leaves(rows: int, order: int, width: int, dtype: np.dtype[Any]) -> Blocks:
    """Cut `rows` rows of `width` elements into leaves, for an R with `order` rows."""
    return Blocks.cut(0, rows, width * dtype.itemsize, 2 * order)


async def check_room(
    leaves: Blocks, order: int, width: int, dtype: np.dtype[Any], spread_bytes: int
) -> None:
    """Raise MemoryError unless a peer can hold its blocks, and the job `spread_bytes` more."""
    # A block exists twice for a moment: in the parts that arrived, and assembled.
    leaf_rows = 2 * min(leaves.count, 2 * LANES_PER_PEER) * len(leaves.span(leaves.count - 1))
    peer_bytes = (leaf_rows + _COPIES_OF_R * order) * width * dtype.itemsize
    if max(peer_bytes, spread_bytes) > capacity.SURELY_FITS_BYTES:
        room = await capacity.survey()
        what = f"one peer's working space for a QR with a triangle of {order} x {order}"
        advice = "use hosts with more memory, or fewer peers on each host"
        capacity.refuse_over(room.whole_bytes, peer_bytes, what, advice)
        what = "keeping the results and the reflectors of this QR"
        capacity.refuse_over(room.spread_bytes, spread_bytes, what, "add hosts or free matrices")


def normalized(values: Array, name: str, top: int, left: int, *, flipped: bool = False) -> Array:
    """Check that a block of the argument `name` is finite, and apply `householder.normalize`.

    The block starts at (top, left) in that argument. With `flipped`, it has been transposed.
    """
    largest = householder.largest_parts(values)
    if not np.isfinite(largest).all():
        row, column = np.argwhere(~np.isfinite(values.T if flipped else values))[0]
        raise ValueError(
            f"{name} must not contain infs or NaNs, "
            f"but has one at row {top + row}, column {left + column}"
        )
    return householder.normalize(values, largest)


def _children(node: Node) -> tuple[Node, Node]:
    first, end = node
    middle = (first + end + 1) // 2
    return (first, middle), (middle, end)


def _is_leaf(node: Node) -> bool:
    return node[1] - node[0] == 1


class Tsqr(SweepFlow):
    """The reduction tree. A subclass loads the leaves, uses the root, and may add a sweep "down".

    R has `order` rows and columns. Any further columns of a leaf are right-hand sides.
    """

    def __init__(
        self,
        matrices: dict[str, LocalTiles],
        created: Sequence[str],
        leaves: Blocks,
        order: int,
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(matrices, created)
        self.leaves, self.order, self.dtype = leaves, order, dtype
        self.root: Node = (0, leaves.count)
        self.sweeps["up"] = Sweep(leaves, self.fetch_leaf, self._reduce_leaf)
        self.sweeps["root"] = Sweep(Blocks(0, order, 1), self.prepare_root, self._process_root)

    def fetch_leaf(self, vp: int, leaf: int) -> list[Hashable]:
        """Ask for the elements of a leaf, and return their keys."""
        raise NotImplementedError

    def load_leaf(self, vp: int, leaf: int) -> tuple[Array, Array]:
        """Assemble a leaf, and return it with the exponents from `normalized`."""
        raise NotImplementedError

    def keep_leaf(self, vp: int, reflectors: Reflectors, reduced: Reduced) -> None:
        """Store at `vp` what the sweep "down" will need from a leaf."""
        self.send([vp], "leaf", reflectors)

    def prepare_root(self, vp: int, _: int) -> list[Hashable]:
        return [("up", *self.root)]

    def use_root(self, vp: int, reduced: Reduced) -> Processed:
        """Do the operation's work with the R of the whole matrix, which it may overwrite."""
        raise NotImplementedError

    def start(self, vps: VpSet) -> None:
        super().start(vps)
        if self.leaves.vp(0) in vps:
            self.open_sweep("up")
            self.open_sweep("root")

    def _vp(self, node: Node) -> int:
        """An inner node is at the first leaf of its second child, so no leaf has two of them."""
        return self.leaves.vp(node[0] if _is_leaf(node) else _children(node)[1][0])

    def _ancestors(self, node: Node) -> Iterator[Node]:
        """The nodes above `node`, from the root down."""
        ancestor = self.root
        while ancestor != node:
            yield ancestor
            first, second = _children(ancestor)
            ancestor = first if node[0] < first[1] else second

    def _send_up(self, node: Node, reduced: Reduced) -> None:
        above = list(self._ancestors(node))
        parent = self._vp(above[-1]) if above else self.sweeps["root"].blocks.vp(0)
        self.send([parent], ("up", *node), reduced)

    def _take_up(self, vp: int, node: Node) -> Reduced:
        r, exponents, residues = self.take(vp, ("up", *node))
        return np.require(r, requirements=["F", "W"]), exponents, residues

    def factor_leaf(self, vp: int, leaf: int) -> tuple[Reflectors, Reduced, float]:
        """Factor a leaf whose elements have arrived. The last result is the number of flops."""
        (block, exponents), order = self.load_leaf(vp, leaf), self.order
        reflectors = householder.factor(block[:, :order])
        householder.reflect(reflectors, block[:, order:], adjoint=True)
        residues = householder.squared_norms(block[order:, order:], exponents[order:])
        rows, sides = len(block), len(residues)
        work = order * (order * (rows - order / 3) + sides * (2 * rows - order))
        reduced = householder.upper(block[:order]), exponents, residues
        return reflectors, reduced, blas.flops(work, self.dtype)

    def _reduce_leaf(self, vp: int, leaf: int) -> Processed:
        """Factor a leaf, and schedule the inner node that shares its vp."""
        reflectors, reduced, flops = self.factor_leaf(vp, leaf)
        if "down" in self.sweeps:
            self.keep_leaf(vp, reflectors, reduced)
        self._send_up((leaf, leaf + 1), reduced)
        for node in self._ancestors((leaf, leaf + 1)):
            if self._vp(node) == vp:
                needs = [("up", *child) for child in _children(node)]
                self.schedule(vp, _TREE_PRIORITY, self.merge, *node, needs=needs)
        return Processed(flops)

    @task_action("merge")
    def merge(self, vp: int, first: int, end: int) -> float:
        """Factor the stacked triangles of a node's children, after giving them the same scale."""
        order = self.order
        (top, top_exponents, top_residues), (bottom, bottom_exponents, bottom_residues) = (
            self._take_up(vp, child) for child in _children((first, end))
        )
        exponents = np.maximum(top_exponents, bottom_exponents)
        householder.scale(top, top_exponents - exponents)
        householder.scale(bottom, bottom_exponents - exponents)
        reflectors = householder.factor_pair(top[:, :order], bottom[:, :order])
        householder.reflect_pair(reflectors, top[:, order:], bottom[:, order:], adjoint=True)
        residues = householder.squared_norms(bottom[:, order:], exponents[order:])
        with np.errstate(over="ignore"):
            residues += top_residues + bottom_residues
        if "down" in self.sweeps:
            self.send([vp], "merged", reflectors)
        self._send_up((first, end), (top, exponents, residues))
        return blas.flops(order**2 * (order / 3 + len(residues)), self.dtype)

    def _process_root(self, vp: int, _: int) -> Processed:
        return self.use_root(vp, self._take_up(vp, self.root))

    def multiply_by_q(self, operand: Array, labels: Array) -> None:
        """Start the product of Q's first `order` columns with `operand`, which is overwritten.

        Each leaf gets its own operand as the input "down", together with `labels`, in which the
        subclass says what the columns are for.
        """
        self._send_down(self.root, operand, labels)
        self.open_sweep("down")

    def _send_down(self, node: Node, operand: Array, labels: Array) -> None:
        if _is_leaf(node):
            self.send([self._vp(node)], "down", (operand, labels))
        else:
            self.schedule_remote(self._vp(node), _TREE_PRIORITY, self.split, *node, operand, labels)

    def stack_operand(self, row: int, top: Array, labels: Array) -> tuple[Array, Array, Array]:
        """The two halves that an inner node multiplies by its reflectors, and their labels.

        The node's second child starts at `row`.
        """
        return top, np.zeros_like(top), labels

    @task_action("split")
    def split(self, vp: int, first: int, end: int, operand: Array, labels: Array) -> float:
        """Multiply by an inner node's reflectors, and pass half of the product to each child."""
        children = _children((first, end))
        row = self.leaves.span(children[1][0]).start
        operand = np.require(operand, requirements=["F", "W"])
        top, bottom, labels = self.stack_operand(row, operand, labels)
        householder.reflect_pair(self.take(vp, "merged"), top, bottom)
        for child, half in zip(children, (top, bottom), strict=True):
            self._send_down(child, half, labels)
        return blas.flops(self.order * top.size, self.dtype)

    def expand(self, reflectors: Reflectors, operand: Array) -> tuple[Array, float]:
        """A leaf's rows of the product with Q, and the number of flops that they took."""
        rows = len(reflectors[0])
        product = np.zeros((rows, operand.shape[1]), self.dtype, order="F")
        product[: self.order] = operand
        householder.reflect(reflectors, product)
        return product, blas.flops(operand.size * (2 * rows - self.order), self.dtype)
