"""Collectives on several hosts: what crosses between them, and that the bits stay the same."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phoenix
from phoenix._codec.fingerprint import fingerprint
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import network
from phoenix._comm.collectives.reduce_ops import operation
from phoenix._limits import MIB
from phoenix.mpi._communicators.algorithm_choice import lowest_first
from phoenix.testing._simulation import Simulation
from tests.support.collectives import Group, bits, run
from tests.support.ranks import run_on

# The prices decide which algorithm would be chosen on one host, and so which one stands in for it.
PRICES = st.sampled_from(["", "byte=1", "latency=1", "gap=1"])
LENGTH = 64
NBYTES = 8 * LENGTH
some = settings(max_examples=40, deadline=None)


@st.composite
def placements(draw):
    """The host of each rank, with several hosts of which at least one is shared, and a root."""
    hosts = draw(st.lists(st.integers(0, 4), min_size=3, max_size=14))
    if draw(st.booleans()):
        hosts.sort()
    if not 1 < len(set(hosts)) < len(hosts):
        hosts = [5, 5, *hosts]
    return hosts, draw(st.integers(0, len(hosts) - 1))


def placed(hosts, prices=""):
    group = Group(len(hosts))
    for member in group.members:
        member.network = network(len(hosts), prices, hosts)
    return group


def entering(group, hosts):
    """The bytes of arrays that entered each host."""
    counts = Counter()
    for (source, dest), nbytes in group.sent.items():
        if hosts[source] != hosts[dest]:
            counts[hosts[dest]] += nbytes
    return counts


def value(rank, length=LENGTH):
    return np.random.default_rng(rank).normal(size=length) * 10.0 ** (rank % 5)


def pair(left, right):
    return left, right


def fewest_crossings(hosts, ends_on):
    """The least that a reduction can cross, found by trying each host for each combination."""

    @cache
    def cost(order, host):
        if isinstance(order, int):
            return int(hosts[order] != host)
        return min(sum(cost(half, at) for half in order) + (at != host) for at in set(hosts))

    order = run(len(hosts), lambda comm: comm.allreduce(comm.rank, pair))[0]
    return min(cost(order, host) for host in ends_on)


@some
@given(placements(), PRICES, st.sampled_from([LENGTH, MIB // 8 + 1]))
def test_a_broadcast_enters_each_other_host_once(placement, prices, length):
    hosts, root = placement
    group, x = placed(hosts, prices), value(root, length)
    results = group.run(lambda comm: comm.bcast(x if comm.rank == root else None, root))
    assert bits(results) == bits([x] * len(hosts))
    counts = entering(group, hosts)
    assert counts.keys() == set(hosts) - {hosts[root]}
    # A small value that is cut into segments is packed together with its description.
    assert all(x.nbytes <= count < x.nbytes + NBYTES / 2 for count in counts.values())


@some
@given(placements(), PRICES, st.booleans())
def test_a_reduction_has_the_same_bits_and_crosses_as_little_as_it_can(placement, prices, in_place):
    hosts, root = placement

    def reduce(comm):
        x = value(comm.rank)
        return comm.reduce(x, root=root, out=x if in_place else None)

    def allreduce(comm):
        x = value(comm.rank)
        return comm.allreduce(x, out=x if in_place else None)

    for program, crossings in (
        (reduce, fewest_crossings(hosts, [hosts[root]])),
        (allreduce, fewest_crossings(hosts, hosts) + len(set(hosts)) - 1),
    ):
        group = placed(hosts, prices)
        assert bits(group.run(program)) == bits(run(len(hosts), program))
        assert entering(group, hosts).total() == crossings * NBYTES


@some
@given(placements(), st.booleans())
def test_every_order_of_combining_is_as_on_one_host(placement, is_pure):
    hosts, root = placement

    async def mpi(comm, root):
        channel = Channel(comm, comm.log)
        with channel:
            channel.sign("reduce")
            total = await lowest_first(channel, [comm.rank], operation(pair), root, is_pure)
        return total if root in (None, comm.rank) else None

    async def program(comm):
        number = await comm.allreduce(float(value(comm.rank)[0]))
        own = await comm.allreduce(comm.rank, pair), await comm.reduce(comm.rank, pair, root)
        return number, own, await mpi(comm, None), await mpi(comm, root)

    assert placed(hosts).run(program) == run(len(hosts), program)


@some
@given(placements())
def test_each_item_of_an_allgather_enters_each_other_host_once(placement):
    hosts, _ = placement
    group, items = placed(hosts), [value(rank, rank + 1) for rank in range(len(hosts))]
    assert bits(group.run(lambda comm: comm.allgather(items[comm.rank]))) == bits(
        [items] * len(hosts)
    )
    assert entering(group, hosts) == {
        host: sum(item.nbytes for item, its in zip(items, hosts, strict=True) if its != host)
        for host in hosts
    }


@some
@given(placements())
def test_a_barrier_holds_every_rank_and_crosses_twice_for_each_further_host(placement):
    hosts, late = placement
    group, entered = placed(hosts), set()

    async def program(comm):
        for _ in range(3):  # these keep one rank behind, since it must hear from all the others
            await comm.gather(None, late, "flat")
        entered.add(comm.rank)
        await comm.barrier()
        return len(entered)

    assert group.run(program) == [len(hosts)] * len(hosts)
    crossed = [key for key in group.departures if key[0] == 3 and hosts[key[1]] != hosts[key[2]]]
    assert len(crossed) == 2 * (len(set(hosts)) - 1)


@pytest.mark.parametrize("hosts", ["aaaaa", "abcde"])
def test_one_host_or_one_rank_a_host_is_planned_for_as_if_there_were_no_hosts(hosts):
    assert network(5, "", hosts) is network(5)


def test_a_named_algorithm_ignores_hosts():
    groups = placed("abab"), Group(4)
    for group in groups:
        group.run(lambda comm: comm.allreduce(value(comm.rank), algorithm="butterfly"))
    assert groups[0].sent == groups[1].sent


def test_run_ranks_knows_the_hosts_of_the_world_and_of_a_split():
    async def program(comm):
        part = await comm.split(comm.rank % 2, -comm.rank)
        return comm._core.network.hosts, part._core.network.hosts

    simulation = Simulation(3, recover=True, peers_per_host=2)
    world = 0, 0, 0, 0, 1, 1
    assert run_on(simulation, program, size=6) == [(world, (0, 1, 1))] * 6


class Summing(phoenix.Rank):
    async def setup(self):
        self.digests = []

    async def step(self):
        self.digests.append(await one_of_each(self.comm, len(self.digests)))
        return len(self.digests) < 6

    async def finish(self):
        return self.digests


async def one_of_each(comm, step):
    x, root = value(comm.rank + step), step % comm.size
    await comm.barrier()
    moved = await comm.bcast(x, root), await comm.allgather(x)
    return fingerprint((moved, await comm.allreduce(x), await comm.reduce(x, root=root)))


@pytest.mark.parametrize("seeds", [[1], pytest.param(range(2, 12), marks=pytest.mark.slow)])
def test_the_bits_stay_the_same_when_ranks_move_to_other_hosts_or_are_replayed(seeds):
    async def expected(comm):
        return [await one_of_each(comm, step) for step in range(6)]

    moves = recoveries = 0
    for seed in seeds:
        simulation = Simulation(4, churn=True, crashes=True, seed=seed, peers_per_host=2)
        assert run_on(simulation, Summing, size=7) == run(7, expected), seed
        moves, recoveries = moves + simulation.moves, recoveries + simulation.recoveries
    assert moves and recoveries
