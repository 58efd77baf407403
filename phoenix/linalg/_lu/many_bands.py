"""The tasks of the LU in a two-dimensional layout, where a tile column has several supertiles.

A task starts at one supertile, and claims the others on its peer that are ready for the same work.
So it works on a *batch*: some bands of some tile columns. How supertiles fall into batches changes
as they move, so every input is addressed to supertiles and says nothing of peers.

The pivots are chosen by tournament pivoting, as in communication-avoiding LU (CALU). Each batch in
the panel offers the rows that partial pivoting would choose from it alone, and the diagonal
supertile chooses among those. A batch that is the whole panel needs no second round.

    in the panel (j = k)                       to its right (j > k)
    offer_candidates  -> "candidates"          exchange_pivot_rows  -> "pivot rows"
    choose_pivots*    -> "choice", "pivots"    solve_for_u*         -> "u", "displaced"
    finish_panel      -> "panel"               subtract_product     -> "room"
    (* only in the band of the diagonal tile; an arrow names the inputs that a task sends)

The next tile column gets the swaps early, as "pivots", so that it can exchange its rows while the
panel is being finished and sent. The other columns get them with the "panel".
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix.linalg._bindings import Array
from phoenix.linalg._blas import flops
from phoenix.linalg._dataflow import Action, task_action
from phoenix.linalg._lu import kernels
from phoenix.linalg._lu.factorization import LOOK_AHEAD, LUFactorization
from phoenix.linalg._lu.swaps import partners_of, pivot_rows_of, swaps_for

# Other peers wait for a batch that is only a part of its tile columns, and its own peer answers no
# message while it computes. So such a batch is kept to about this many flops.
SHARED_TASK_FLOPS = 400_000_000
# The look-ahead for a tile column that several peers share, since each step takes four messages.
SHARED_LOOK_AHEAD = 4

# Rows that span several tile columns: the numbers of those columns, and a row-major array.
_Rows: TypeAlias = tuple[list[int], Array]
# A part of a panel: the step's swaps, some bands, and those bands' rows, one above another.
_Panel: TypeAlias = tuple[Array, list[int], Array]


class _Batch(NamedTuple):
    """The supertiles that lie in one of `bands` and one of the tile `columns`."""

    bands: list[int]
    columns: list[int]


class ManyBandLU(LUFactorization):
    """The LU of a matrix with several bands."""

    # The holders of the supertiles of each tile column, as the ownership map `_mapped_by` has them.
    _column_holders: dict[int, list[int]]
    _mapped_by: Ownership | None = None

    def start(self, vps: VpSet) -> None:
        supertiles = self.grid.supertiles_in(vps)
        for vp in supertiles:
            # Beyond the look-ahead, all columns are loaded first, so that they make wide batches.
            priority = min(self._priority(vp, 0), (0, 0, self.grid.supertiles[vp][1]))
            self.schedule(vp, priority, self.load_column, 0)
        if supertiles and not any(band[0] in vps for band in self.grid.vps):
            bands = {self.grid.supertiles[vp][0] for vp in supertiles}
            self._warm_buffer(sum(len(self.grid.rows[band]) for band in bands))

    @task_action("load_column")
    def load_column(self, first: int, step: int) -> None:
        for vp in self._vps(self._claim_column(first, self.load_column, step)):
            self.send([vp], "sums of A", self._load(vp))
            self._begin_step(vp, step)

    def _begin_step(self, vp: int, step: int) -> None:
        """Schedule a supertile's first task of `step`, or finish it if it has no rows left."""
        band, j = self.grid.supertiles[vp]
        if band not in self.active_bands[step]:
            self._finish(vp)
        elif j > step:
            priority = self._priority(vp, step, brief=self._is_shared(j))
            needs = [self._swaps_key(j, step)]
            self.schedule(vp, priority, self.exchange_pivot_rows, step, needs=needs)
        else:
            # This comes after the updates of the column's other bands, so that it can claim them.
            priority = (*self._priority(vp, step), 1)
            self.schedule(vp, priority, self.offer_candidates, step)

    def _swaps_key(self, j: int, step: int) -> Hashable:
        """The input in which tile column `j` gets the swaps, and the diagonal tile of L."""
        return ("pivots" if j == step + 1 else "panel", step)

    # Batches.

    def _vps(self, batch: _Batch) -> list[int]:
        return [self.grid.vps[band][j] for j in batch.columns for band in batch.bands]

    def _claim_column(self, first: int, action: Action, step: int) -> _Batch:
        """Claim the supertiles in the tile column of `first` that are ready for the same task."""
        own, j = self.grid.supertiles[first]
        claimed = self.claim([band[j] for band in self.grid.vps], action, step, self.grid.bands)
        return _Batch(sorted([own, *(self.grid.supertiles[vp][0] for vp in claimed)]), [j])

    def _claim_batch(
        self, first: int, action: Action, step: int, among: Iterable[int] | None = None
    ) -> _Batch:
        """Claim a tile column, and those on its right that are ready in the same bands.

        They must also have the same holders, so that a peer gets no columns but its own in the
        batch's messages. A column within the look-ahead is urgent, so it runs alone. `among`
        limits the columns that may be claimed.
        """
        bands, (j,) = batch = self._claim_column(first, action, step)
        if j - step <= self._look_ahead(j):
            return batch
        grid, ready = self.grid, self.ready(action, step)
        rows = sum(grid.above[band][-1] - grid.above[band][step] for band in bands)
        most = self.tiles.batch_size(rows)
        if len(bands) < len(self.active_bands[step]):
            most = max(2, SHARED_TASK_FLOPS // (2 * rows * grid.block**2))
        holders = self._holders(j)
        for other in range(j + 1, self.steps) if among is None else among:
            if len(batch.columns) >= most:
                break
            if other > j and grid.vps[bands[0]][other] in ready and self._holders(other) == holders:
                vps = [band[other] for band in grid.vps if band[other] in ready]
                if vps == self._vps(_Batch(bands, [other])):
                    self.claim(vps, action, step, len(vps))
                    batch.columns.append(other)
        return batch

    def _holders(self, j: int) -> list[int]:
        """The peer of each supertile in a tile column. A stale answer costs only time."""
        if self._mapped_by is not (ownership := self.call.ownership):
            self._mapped_by, self._column_holders = ownership, {}
        if j not in self._column_holders:
            self._column_holders[j] = [ownership.holder(band[j]) for band in self.grid.vps]
        return self._column_holders[j]

    def _is_shared(self, j: int) -> bool:
        """Whether several peers hold a tile column, and so have to wait for each other."""
        holders = self._holders(j)
        return holders.count(holders[0]) < len(holders)

    def _look_ahead(self, j: int) -> int:
        return SHARED_LOOK_AHEAD if self._is_shared(j) else LOOK_AHEAD

    def _part_of(self, panel: _Panel, band: int, step: int) -> Array:
        """View one band's rows of a panel."""
        _, bands, rows = panel
        above = self.grid.above
        heights = [above[each][-1] - above[each][step] for each in bands[: bands.index(band) + 1]]
        return rows[sum(heights[:-1]) : sum(heights)]

    def _wide(self, band: int, columns: list[int]) -> Iterator[tuple[slice, Array]]:
        return self.tiles.joined([self.grid.vps[band][j] for j in columns])

    def _take_rows(self, band: int, columns: list[int], rows: Array) -> Array:
        """Copy some rows of a band's supertiles into one row-major array."""
        parts = [kernels.take_rows(wide, rows) for _, wide in self._wide(band, columns)]
        return kernels.rows_side_by_side(parts)

    def _received_rows(self, band: int, columns: list[int], key: Hashable) -> Array:
        """Take an input of type `_Rows` from a band's supertiles, and return their part of it."""
        values: list[_Rows] = [self.take(self.grid.vps[band][j], key) for j in columns]
        sent, _ = values[0]
        start = sent.index(columns[0])
        if sent[start : start + len(columns)] == columns:  # as is usual, so nothing is copied
            return self._columns_of(values[0], columns[0], columns[-1])
        parts = [self._columns_of(value, j, j) for j, value in zip(columns, values, strict=True)]
        return kernels.rows_side_by_side(parts)

    def _columns_of(self, value: _Rows, first: int, last: int) -> Array:
        """View the part of `value` from tile column `first` to tile column `last`."""
        (sent, rows), block = value, self.grid.block
        end = None if last == sent[-1] else (sent.index(last) + 1) * block
        return rows[:, sent.index(first) * block : end]

    # Tasks in the panel.

    @task_action("offer_candidates")
    def offer_candidates(self, first: int, step: int) -> float:
        """Play the tournament's first round: factor a copy of this peer's part of the panel.

        That shows which rows partial pivoting would choose. Their original values go to the
        diagonal supertile. If the part is the whole panel, the copy is the result.
        """
        grid, diagonal = self.grid, self.grid.diagonal(step)
        bands, _ = self._claim_column(first, self.offer_candidates, step)
        bands.sort(key=lambda band: band != grid.band_of[step])  # the top must come first
        vps = self._vps(_Batch(bands, [step]))
        parts = [self._remaining(vp, step) for vp in vps]
        numbers = np.concatenate([grid.rows[band][grid.above[band][step] :] for band in bands])
        numbers -= step * grid.block
        stacked = kernels.stack(parts)
        swaps = kernels.factor(stacked)
        ends = np.cumsum([len(part) for part in parts]).tolist()
        spans = [(end - len(part), end) for part, end in zip(parts, ends, strict=True)]
        needs = self._flow_control_needs(step)
        if len(bands) == len(self.active_bands[step]) and self.has_inputs(diagonal, needs):
            for part, (start, end) in zip(parts, spans, strict=True):
                kernels.copy(part, stacked[start:end])
            swaps = numbers[swaps].astype(np.intc)
            self._announce_pivots(step, swaps, stacked)
            self._send_panel(bands, step, swaps, stacked)
            return self._factor_flops(*stacked.shape)
        best = np.sort(pivot_rows_of(swaps))
        rows = [
            kernels.take_rows(part, best[(start <= best) & (best < end)] - start)
            for part, (start, end) in zip(parts, spans, strict=True)
        ]
        offer, priority = (numbers[best], kernels.stack(rows)), self._priority(first, step)
        for band in bands:  # the diagonal supertile waits to hear from every band
            self.send([diagonal], ("candidates", band), offer if band == bands[0] else None)
        if diagonal in vps:
            needs += [("candidates", band) for band in self.active_bands[step]]
            self.schedule(diagonal, priority, self.choose_pivots, step, needs=needs)
        for vp in vps:
            self.schedule(vp, priority, self.finish_panel, step, needs=["choice"])
        return self._factor_flops(*stacked.shape)

    @task_action("choose_pivots")
    def choose_pivots(self, vp: int, step: int) -> float:
        """Play the tournament's final round: factor all the candidates to choose the pivots.

        That also yields the factored diagonal tile. It is sent to the whole panel with the swaps
        and the old top, from which each band takes the displaced rows that it is due.
        """
        bands, width = self.active_bands[step], self.grid.width(step)
        offers = [offer for band in bands if (offer := self.take(vp, ("candidates", band)))]
        numbers = np.concatenate([numbers for numbers, _ in offers])
        rows = kernels.stack([rows for _, rows in offers])
        swaps = swaps_for(numbers[pivot_rows_of(kernels.factor(rows))])
        new_top = self._announce_pivots(step, swaps, rows)
        choice = swaps, new_top, kernels.snapshot(self._remaining(vp, step)[:width])
        panel = self.by_holder(self._vps(_Batch(bands, [step])))
        self._broadcast(list(panel.values()), "choice", choice)
        return self._factor_flops(*rows.shape)

    def _announce_pivots(self, step: int, swaps: Array, factored: Array) -> Array:
        """Send the swaps to the next tile column, and return a copy of the diagonal tile."""
        grid, top_band = self.grid, self.grid.band_of[step]
        self._check_pivots(step, factored)
        tile = kernels.snapshot(factored[: len(swaps)])
        if step + 1 < self.steps:
            for band in self.active_bands[step]:
                value = swaps, [top_band], tile if band == top_band else None
                self.send([grid.vps[band][step + 1]], ("pivots", step), value)
        needs = [("sums", band) for band in range(grid.bands)]
        priority = self._last_priority(step)
        self.schedule(grid.diagonal(step), priority, self.report_pivots, step, swaps, needs=needs)
        return tile

    @task_action("finish_panel")
    def finish_panel(self, first: int, step: int) -> float:
        """Finish this peer's part of the panel: swap its rows, divide by U, and send it."""
        bands, _ = self._claim_column(first, self.finish_panel, step)
        work = 0.0
        for band in bands:
            vp = self.grid.vps[band][step]
            swaps, new_top, old_top = self.take(vp, "choice")
            if moves := self._swap_plan(step, swaps).by_band.get(band):
                displaced = kernels.take_rows(old_top, moves.displaced)
                kernels.put_rows(self.tiles[vp], moves.places, displaced)
            if band == self.grid.band_of[step]:
                kernels.copy(self._remaining(vp, step)[: len(swaps)], new_top)
            below = self._remaining(vp, step + 1)
            kernels.divide_by_upper(below, new_top)
            work += below.size * len(swaps) / 2
        self._send_panel(bands, step, swaps)
        return flops(work, self.tiles.dtype)

    def _send_panel(
        self, bands: list[int], step: int, swaps: Array, stacked: Array | None = None
    ) -> None:
        """Send some bands of a finished panel to the right, in one message for each peer.

        `stacked` is a copy of all those bands, if there is one already.
        """
        grid, key = self.grid, ("panel", step)
        parts = {band: self._remaining(grid.vps[band][step], step) for band in bands}
        by_holder = self.by_holder(self._vps(_Batch(bands, list(range(step + 1, self.steps)))))
        # The panel never changes again, so only readers elsewhere need a copy.
        here = by_holder.pop(self.call.me, [])
        for band, part in parts.items():
            readers = [vp for vp in here if grid.supertiles[vp][0] == band]
            self.send(readers, key, (swaps, [band], part))
            self._finish(grid.vps[band][step])
        by_bands: dict[frozenset[int], list[list[int]]] = {}
        for readers in by_holder.values():
            wanted = frozenset(grid.supertiles[vp][0] for vp in readers)
            by_bands.setdefault(wanted, []).append(readers)
        for wanted, readers_by_holder in by_bands.items():
            ordered, rows = [band for band in bands if band in wanted], stacked
            if rows is None or ordered != bands:
                rows = kernels.stack([parts[band] for band in ordered])
            self._broadcast(readers_by_holder, key, (swaps, ordered, rows))

    # Tasks to the right of the panel.

    @task_action("exchange_pivot_rows")
    def exchange_pivot_rows(self, first: int, step: int) -> float | None:
        """Start a step in a batch. If that is whole tile columns, do all of the step at once."""
        batch = self._claim_batch(first, self.exchange_pivot_rows, step)
        swaps = self.read(first, self._swaps_key(batch.columns[0], step))[0]
        if len(batch.bands) == len(self.active_bands[step]) and all(
            self.has_inputs(vp, [("panel", step)]) for vp in self._vps(batch)
        ):
            return self._update_whole_columns(batch, step, swaps)
        self._send_pivot_rows(batch, step, swaps)
        return None

    def _update_whole_columns(self, batch: _Batch, step: int, swaps: Array) -> float:
        """Swap rows, solve for U and subtract `L @ U`, all in place and with no messages."""
        grid, (bands, columns), top_band = self.grid, batch, self.grid.band_of[step]
        if len(columns) > 1:
            self.repack_after_move(self.tiles, lambda j: j - step)
        parts = {band: self._panel_part(band, columns[0], step) for band in bands}
        partners, work = partners_of(grid, step, swaps), 0.0
        views = {band: [wide for _, wide in self._wide(band, columns)] for band in bands}
        if any(len(pieces) > 1 for pieces in views.values()):  # not adjacent in memory
            views = {band: [self.tiles[grid.vps[band][j]] for j in columns] for band in bands}
        for pieces in zip(*views.values(), strict=True):
            wide = dict(zip(bands, pieces, strict=True))
            top = wide[top_band][grid.above[top_band][step] :][: grid.block]
            kernels.swap_rows_with(top, wide, partners)
            kernels.solve_lower_wide(parts[top_band][: grid.block], top)
            work += top.size * grid.block / 2
            for band in bands:
                work += self._subtract(band, step, wide[band], parts[band], top)
        self._end_step(batch, step)
        return flops(work, self.tiles.dtype)

    def _send_pivot_rows(self, batch: _Batch, step: int, swaps: Array) -> None:
        """Send a batch's pivot rows to the band of the diagonal tile, and await its answer."""
        (bands, columns), top_band = batch, self.grid.band_of[step]
        plan = self._swap_plan(step, swaps)
        tops = self._vps(_Batch([top_band], columns))
        for band in bands:
            needs = [("panel", step), ("u", step)]
            if moves := plan.by_band.get(band):
                rows = self._take_rows(band, columns, moves.places)
                self.send(tops, ("pivot rows", step, band), (columns, rows))
                needs.append(("displaced", step))
            for vp in self._vps(_Batch([band], columns)):
                self.schedule(
                    vp, self._priority(vp, step), self.subtract_product, step, needs=needs
                )
        if top_band in bands:
            pivot_rows = [("pivot rows", step, band) for band in plan.by_band]
            for vp in tops:
                priority = self._priority(vp, step, brief=True)
                self.schedule(vp, priority, self.solve_for_u, step, needs=pivot_rows)

    @task_action("solve_for_u")
    def solve_for_u(self, first: int, step: int) -> float:
        """Solve for a batch's tiles of U, and send those and the displaced rows to the bands."""
        grid = self.grid
        (top_band,), columns = self._claim_batch(first, self.solve_for_u, step)
        panel = self.read(first, self._swaps_key(columns[0], step))
        plan, start = self._swap_plan(step, panel[0]), grid.above[top_band][step]
        old_top = self._take_rows(top_band, columns, start + plan.order_of_top)
        u = kernels.uninitialized_rows(old_top.shape, old_top)
        kernels.put_rows(u, plan.staying_slots, old_top[: len(plan.staying)])
        displaced, end = {}, len(plan.staying)
        for band, moves in plan.by_band.items():
            pivot_rows = self._received_rows(top_band, columns, ("pivot rows", step, band))
            kernels.put_rows(u, moves.slots, pivot_rows)
            displaced[band] = old_top[end : end + len(pivot_rows)]
            end += len(pivot_rows)
        kernels.solve_lower_rows(self._part_of(panel, top_band, step)[: grid.block], u)
        for across, wide in self._wide(top_band, columns):
            kernels.copy(wide[start : start + grid.block], u[:, across])
        readers = self.by_holder(self._vps(_Batch(self.active_bands[step], columns)))
        self._broadcast(list(readers.values()), ("u", step), (columns, u))
        for band, rows in displaced.items():
            self.send(self._vps(_Batch([band], columns)), ("displaced", step), (columns, rows))
        return flops(u.size * grid.block / 2, self.tiles.dtype)

    @task_action("subtract_product")
    def subtract_product(self, first: int, step: int) -> float:
        """Store a batch's displaced rows, and subtract `L @ U`. Nearly all the flops are here."""
        # The batch stays within one array of U, which therefore need not be copied.
        with_u, _ = self.read(first, ("u", step))
        bands, columns = batch = self._claim_batch(first, self.subtract_product, step, with_u)
        if len(columns) > 1:
            self.repack_after_move(self.tiles, lambda j: j - step)
        plan, work = self._swap_plan(step, self.read(first, ("panel", step))[0]), 0.0
        for band in bands:
            part = self._panel_part(band, columns[0], step)
            u = self._received_rows(band, columns, ("u", step))
            if moves := plan.by_band.get(band):
                displaced = self._received_rows(band, columns, ("displaced", step))
            for across, wide in self._wide(band, columns):
                if moves:
                    kernels.put_rows(wide, moves.places, displaced[:, across])
                work += self._subtract(band, step, wide, part, u[:, across])
        self._end_step(batch, step)
        return flops(work, self.tiles.dtype)

    def _panel_part(self, band: int, j: int, step: int) -> Array:
        return self._part_of(self.read(self.grid.vps[band][j], ("panel", step)), band, step)

    def _subtract(self, band: int, step: int, supertiles: Array, part: Array, u: Array) -> float:
        """Subtract `L @ U` from a band's rows below the top. Return the multiply-adds."""
        start, below = self.grid.above[band][step : step + 2]
        kernels.subtract_product(supertiles[below:], part[below - start :], u)
        return (len(supertiles) - below) * u.size

    def _end_step(self, batch: _Batch, step: int) -> None:
        for vp in self._vps(batch):
            self.take(vp, ("panel", step))
            if batch.columns[0] == step + 1:
                self.take(vp, ("pivots", step))
            self._begin_step(vp, step + 1)
        self._count_for_flow_control(step, batch)

    # Flow control, which bounds the memory of the panels that wait at a slow peer.

    def _count_for_flow_control(self, step: int, batch: _Batch) -> None:
        """Panel `step + window` is finished only when every supertile has used panel `step`.

        The tile columns up to that panel need not be counted, since it waits for them anyway.
        """
        waiting = step + self.window
        if amount := len(batch.bands) * sum(j > waiting for j in batch.columns):
            total = len(self.active_bands[step]) * (self.steps - 1 - waiting)
            self.count(self.grid.diagonal(waiting), "room", amount, total)

    def _flow_control_needs(self, step: int) -> list[Hashable]:
        return ["room"] if self.window <= step < self.steps - 1 else []

    # Reports.

    def _finish(self, vp: int) -> None:
        self._report_rhs(vp)
        j = self.grid.supertiles[vp][1]
        self.schedule(vp, self._last_priority(j), self.send_sums, j)

    @task_action("send_sums")
    def send_sums(self, first: int, j: int) -> None:
        """Send the diagonal supertile the column sums of some supertiles, as they were and are."""
        for band in self._claim_column(first, self.send_sums, j).bands:
            vp = self.grid.vps[band][j]
            sums = self.take(vp, "sums of A"), self._sums_of_u(vp)
            self.send([self.grid.diagonal(j)], ("sums", band), sums)

    @task_action("report_pivots")
    def report_pivots(self, vp: int, step: int, swaps: Array) -> None:
        sums = [self.take(vp, ("sums", band)) for band in range(self.grid.bands)]
        self._report_step(step, swaps, [of_a for of_a, _ in sums], [of_u for _, of_u in sums])
