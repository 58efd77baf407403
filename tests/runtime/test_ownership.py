import threading

import numpy as np
import pytest
import trio

import phoenix
from phoenix import P_get_assigned_vps, P_recv, P_send, P_set_assigned_vps, Store, VpSet
from phoenix._api.job_wide_calls import perform
from phoenix._runtime.current import current
from phoenix._runtime.delivery import Mailbox
from phoenix._runtime.migration import Migration
from phoenix._runtime.work import Work
from tests.support.simulated import LAST_VP, me, results, simulate, simulation

LOW = VpSet.range(0, 100)


def test_starting_peers_own_equal_contiguous_shares():
    async def main():
        return P_get_assigned_vps()

    assert list(results(main, 4).values()) == VpSet.all().split(4)


def test_a_claim_brings_entries_and_waiting_messages_in_order():
    async def main():
        store = Store("s")
        if me() == 0:
            store[5] = np.arange(5000)
            for number in range(3):
                await P_send(5, number)
        await phoenix.once(int)
        if me() == 1:
            await P_set_assigned_vps(LOW)
            return P_get_assigned_vps(), store[5].sum(), [await P_recv() for _ in range(3)]

    assert results(main)[1] == (LOW, 12497500, [(5, 0), (5, 1), (5, 2)])


def test_dropped_vps_keep_their_state_until_claimed():
    async def main():
        store = Store("s")
        if me() == 0:
            store[5] = "kept"
            await P_send(5, "early")
            await P_set_assigned_vps(VpSet.empty())
            assert len(store) == 0
            await P_send(5, "late")
        assert [message async for message in phoenix.messages()] == []
        assert [pair for part in await phoenix.gather(store.items) for pair in part] == [
            (5, "kept")
        ]
        if me() == 1:
            await P_set_assigned_vps(LOW)
            return dict(store), await P_recv(), await P_recv()

    assert results(main)[1] == ({5: "kept"}, (5, "early"), (5, "late"))


def test_of_two_overlapping_claims_the_later_wins():
    async def main():
        if me() == 0:
            await trio.sleep(1)  # both claims wait for this peer's safe point
        else:
            await trio.sleep(me() / 10)
            await P_set_assigned_vps(VpSet.range(50 * me(), 50 * me() + 100))
        await phoenix.once(int)
        return P_get_assigned_vps()

    owned = results(main, 3)
    assert (owned[1], owned[2]) == (VpSet.range(50, 100), VpSet.range(100, 200))


def test_two_peers_can_swap_their_vps():
    async def main():
        await P_set_assigned_vps(~P_get_assigned_vps())
        return P_get_assigned_vps()

    assert list(results(main).values()) == VpSet.all().split(2)[::-1]


def test_nothing_moves_inside_pinned():
    async def main():
        if me() == 1:
            await P_set_assigned_vps(LOW)
            return trio.current_time()
        with phoenix.pinned():
            with trio.move_on_after(2):
                await P_recv()
            await phoenix.safe_point()
            return P_get_assigned_vps() >= LOW

    kept, granted_at = results(main).values()
    assert kept
    assert 2 < granted_at < 2.1


@pytest.mark.parametrize("seed", range(4))
def test_a_claim_waits_for_another_tasks_pin(seed):
    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(P_set_assigned_vps, LOW)
            with phoenix.pinned():
                await trio.sleep(1)
                inside = P_get_assigned_vps()
                with pytest.raises(phoenix.UsageError, match="pinned"):
                    await P_set_assigned_vps(LOW)
        return inside, P_get_assigned_vps()

    assert results(main, 1, seed=seed) == {0: (VpSet.all(), LOW)}


def test_after_a_claim_a_leavers_vps_have_no_owner():
    async def main():
        await P_set_assigned_vps(VpSet.of([me()]))
        Store("s")[me()] = me()
        await phoenix.once(int)
        if me() == 1:
            await phoenix.leave()
        await phoenix.once(trio.sleep, 1)
        before = P_get_assigned_vps()
        await P_set_assigned_vps(LOW)
        return before, dict(Store("s"))

    assert results(main) == {0: (VpSet.of([0]), {0: 0, 1: 1})}


def test_a_store_refuses_vps_that_are_owned_elsewhere():
    async def main():
        store, elsewhere = Store("s"), LAST_VP if me() == 0 else 0
        for use in (store.get, store.__getitem__, store.__contains__, store.setdefault):
            with pytest.raises(phoenix.NotOwnedError, match=f"'s' was used at vp {elsewhere}"):
                use(elsewhere)
        with pytest.raises(phoenix.NotOwnedError):
            store[elsewhere] = 1
        with pytest.raises(phoenix.NotOwnedError):
            store.items(VpSet.all())
        with pytest.raises(ValueError, match="outside the space"):
            store[-1] = 1
        with pytest.raises(TypeError, match="must be an integer"):
            store["word"] = 1
        return len(store)

    assert results(main) == {0: 0, 1: 0}


def test_a_store_is_a_mapping_in_vp_order():
    async def main():
        store = Store("s")
        store.update({9: "c", np.uint64(2): "a", 5: "b"})
        first = list(store)
        del store[5]
        store[7] = "d"
        part = Store("s").items(VpSet.range(3, 9))
        store.clear()
        return first, part, len(store)

    assert phoenix.run(main) == ([2, 5, 9], [(7, "d")], 0)


def test_an_entry_that_cannot_move_is_named():
    async def main():
        if me() == 0:
            Store("files")[3] = [threading.Lock()]
            await phoenix.leave()
        await P_recv()

    with pytest.raises(phoenix.NotSendableError, match="store 'files' at vp 3"):
        simulate(main)


def test_large_state_moves_in_pieces(monkeypatch):
    sizes = []
    collect = Migration.collect

    def measure(self, source, frame):
        sizes.append(phoenix._transport.frame.size_bytes(frame))
        collect(self, source, frame)

    monkeypatch.setattr(Migration, "collect", measure)

    async def main():
        store = Store("s")
        if me() == 0:
            store.update((vp, np.full(10_000, vp)) for vp in range(200))
            await phoenix.leave()
        return sum(await phoenix.gather(lambda vps: sum(int(a[-1]) for _, a in store.items(vps))))

    assert results(main) == {1: sum(range(200))}
    assert max(sizes) < 1.1 * phoenix._limits.PIECE_BYTES < sum(sizes) / 10


def test_a_slow_peer_gives_up_vps_and_equal_peers_do_not():

    class Grind(Work):
        async def run(self):
            while trio.current_time() < 5:
                await self.call.computed(1e9, 0)
                await self.call.safe_point()
            self.call.report(self.call.me, self.call.held.size / 2**64)

    async def main(slowdown):
        simulation().slowdown[1] = slowdown
        return await perform("grind", (), Grind(), total=2)

    assert results(lambda: main(2.0))[0] == pytest.approx([2 / 3, 1 / 3], abs=0.02)
    job, shares = simulate(lambda: main(1.1))
    assert (job.moves, shares[0]) == (0, [0.5, 0.5])


def test_orders_served_together_scan_the_mailbox_once_and_keep_its_order(monkeypatch):
    take, scanned = Mailbox.take, []
    monkeypatch.setattr(Mailbox, "take", lambda box, vps: scanned.append(box) or take(box, vps))

    async def main():
        if me() == 0:
            for number in range(12):
                await P_send(number % 4, number)
            await phoenix.P_send_many(np.arange(4, dtype=np.uint64), np.arange(12, 16))
        await phoenix.once(int)
        if me() == 0:
            await trio.sleep(0.5)  # away from any safe point, until all three orders have come
        else:
            await P_set_assigned_vps(VpSet.of([me()]))
        received = [(await P_recv())[1] for _ in range(4)]
        await phoenix.once(int)
        return received, scanned.count(current("test").delivery.mailbox)

    outcomes = results(main, 4)
    assert [outcomes[peer][0] for peer in range(4)] == [list(range(vp, 16, 4)) for vp in range(4)]
    assert outcomes[0][1] == 1
