import pytest
import trio

import phoenix
from phoenix import P_get_assigned_vps, P_recv, P_send, Store, VpSet, gather, messages, once
from phoenix._runtime.current import PEER
from tests.support.simulated import LAST_VP, eventually, me, results, simulate, simulation


async def admit():
    joiner = simulation().join()
    await eventually(lambda: joiner.membership.is_member or joiner.membership.ending)
    return joiner.membership.ending and joiner.membership.ending.cause


def test_a_joiner_replays_results_and_its_replayed_sends_are_dropped():
    calls = []

    async def main():
        await P_send(0, "from a founder")
        value = await once(lambda: calls.append(me()) or "computed")
        await once(admit)
        received = [text async for _, text in messages()]
        await once(trio.sleep, 0.1)
        return value, received, P_get_assigned_vps().size / 2**64

    found = results(main)
    assert calls == [0]
    assert [value for value, _, _ in found.values()] == ["computed"] * 3
    assert [text for _, received, _ in found.values() for text in received] == [
        "from a founder"
    ] * 2
    assert [share for _, _, share in found.values()] == pytest.approx([1 / 3] * 3, rel=0.15)


def test_a_joiner_that_reaches_nobody_names_the_address_as_people_write_it():
    async def main():
        simulation().contacts = lambda: [("::1", 7400)]
        return await once(admit)

    assert "cannot join the job: [::1]:7400: connection refused" in results(main)[0]


def test_a_joiners_sends_after_the_records_end_arrive():
    async def main():
        await P_send(0, me())
        await once(admit)
        return [number async for _, number in messages()]

    assert sorted(number for got in results(main).values() for number in got) == [0, 1, 2]


def test_code_between_calls_runs_once_for_each_vp_through_any_moves():
    vps = [VpSet.all().split(20)[part].intervals()[0][0] for part in range(20)]

    async def main():
        store = Store("s")
        for _ in range(15):
            await trio.sleep(me() * 1e-4)
            for vp in vps:
                if vp in P_get_assigned_vps():
                    store[vp] = store.get(vp, 0) + 1
            parts = await gather(store.items)
        return [count for part in parts for _, count in part]

    for seed in range(10):
        assert phoenix.testing.run(main, churn=True, seed=seed) == [15] * 20


def test_a_leaver_does_not_wait_for_its_heirs_safe_point():
    async def main():
        if me() == 1:
            Store("s")[LAST_VP] = "handed over"
            await phoenix.leave()
        await trio.sleep(1)
        left = simulation().everyone[1].membership.ending.outcome, LAST_VP in P_get_assigned_vps()
        await phoenix.safe_point()
        return left, Store("s")[LAST_VP]

    assert results(main) == {0: (("left", False), "handed over")}


def test_a_job_whose_peers_all_leave_stops_with_status_75():
    with pytest.raises(phoenix.JobError, match="no checkpoint was written"):
        simulate(phoenix.leave, 3)


def test_a_joiner_catches_calls_that_are_shorter_than_its_round_trip():
    async def main():
        joiner = await once(lambda: simulation().join() and 1)
        while not await once(lambda: len(PEER.get().membership.roster.members) > 1):
            await trio.sleep(1e-5)
        return joiner

    assert results(main, 1) == {0: 1, 1: 1}


def test_a_joiner_that_waits_for_a_past_message_says_why_and_harms_nothing():
    async def main():
        await P_send(me() and LAST_VP, None)
        await P_recv()
        await once(int)
        return await once(admit)

    causes = results(main)
    assert list(causes) == [0, 1]
    assert "cannot catch up" in causes[0]
    assert "P_recv" in causes[0]


def test_a_joiner_that_is_stuck_after_the_others_have_returned_ends_quietly():
    async def main():
        if me() == 0:
            await admit()
        else:
            await P_recv()

    job, finished = simulate(main, 1)
    assert (list(finished), job.everyone[1].membership.ending.status) == ([0], 0)


def test_a_joiner_that_is_stuck_before_a_call_is_sent_away_and_its_vps_come_back():
    async def main():
        if me() == 0:
            Store("s")[LAST_VP] = "kept"
            await admit()
        else:
            await P_recv()
        return await gather(Store("s").items)

    job, finished = simulate(main, 1)
    assert finished == {0: [[(LAST_VP, "kept")]]}
    assert "the job has gone on to gather" in job.refusals[0]


def test_a_joiner_at_another_call_is_refused_with_both_sides():
    async def main():
        return await once(admit) if me() < 2 else await gather(str)

    cause = results(main)[0]
    assert "once(" in cause
    assert "gather(" in cause


def test_a_joiner_that_dies_before_it_is_a_member_harms_nothing():
    async def lose_a_joiner():
        joiner = simulation().join()
        await eventually(lambda: joiner.main_task)
        simulation().crash(joiner)
        await trio.sleep(1)

    async def main():
        await trio.sleep(me())
        await once(lose_a_joiner)

    assert list(results(main)) == [0, 1]


def test_a_crash_ends_every_peer_and_names_the_lost_one():
    async def main():
        if me() == 2:
            simulation().crash(PEER.get())
        await trio.sleep_forever()

    with pytest.raises(phoenix.JobError, match=r"peer 2 .* was lost"):
        simulate(main, 4)


def test_a_lead_that_dies_while_it_retires_ends_the_job():
    async def main():
        if me() == 0:
            PEER.get().leave()
            await trio.sleep(70e-6)  # its successor is named, and has not yet taken over
            simulation().crash(PEER.get())
        await gather(str)

    with pytest.raises(phoenix.JobError, match=r"peer 0 .* was lost"):
        simulate(main, 3)


def test_a_joiner_that_got_vps_while_it_waits_for_a_past_message_harms_nothing():
    async def main():
        await once(phoenix.P_broadcast, VpSet.all(), "settings")
        await P_recv()
        if me() == 0:
            await admit()
        for _ in range(20):
            await trio.sleep(0.01)
            await phoenix.safe_point()
        return sum(await gather(lambda vps: vps.size))

    assert results(main) == {0: 2**64, 1: 2**64}


def test_a_leaver_that_broke_out_of_messages_does_not_wait_for_the_others():
    async def main():
        if me() == 1:
            await P_send(LAST_VP, None)
        else:
            await trio.sleep(1)
        leaver = simulation().everyone[1].membership.ending
        async for _ in messages():
            break
        if me() == 1:
            await phoenix.leave()
        return leaver.outcome

    assert results(main) == {0: "left"}


def test_the_map_stays_small_under_long_churn():
    async def replace_a_peer(turn):
        await admit()
        simulation().leave(simulation().running()[turn % 4])

    async def main():
        for turn in range(25):
            await once(replace_a_peer, turn)
            await once(trio.sleep, 0.01)
        return len(PEER.get().delivery.router.ownership), P_get_assigned_vps().size / 2**64

    found = results(main, 4)
    assert min(found) >= 4
    assert [share for _, share in found.values()] == pytest.approx([0.25] * 4, rel=0.15)
    assert max(intervals for intervals, _ in found.values()) <= 8 * 4
