"""Graph and distributed graph topologies, with repeated edges, self-edges and lone ranks."""

import itertools

import numpy as np
from cases import attempt
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
after, before = (rank + 1) % size, (rank - 1) % size


def graph_of(neighbours):
    index = list(itertools.accumulate(map(len, neighbours)))
    return comm.Create_graph(index, list(itertools.chain(*neighbours)))


GRAPHS = [
    graph_of([[(r + 1) % size, r, (r - 1) % size, r] for r in range(size)]),
    graph_of([[0, *range(1, size), *range(1, size)], *[[0, 0]] * (size - 1)]),
]
DIST_GRAPHS = [
    comm.Create_dist_graph_adjacent([before], [after]),
    comm.Create_dist_graph_adjacent(
        [before, rank, before], [after, after, rank][:: 1 if size > 1 else -1], [1, 2, 3], [1, 3, 2]
    ),
    comm.Create_dist_graph_adjacent(range(rank), range(size - 1, rank, -1), reorder=False),
    comm.Create_dist_graph_adjacent([], [], MPI.WEIGHTS_EMPTY, MPI.WEIGHTS_EMPTY),
    # One rank gives every edge, since Open MPI lists those of several in order of arrival.
    comm.Create_dist_graph([0, size - 1], [size + 1, 1], [*range(size), size - 1, 0])
    if rank == 0
    else comm.Create_dist_graph([], [], []),
]
ALL = GRAPHS + DIST_GRAPHS


def case_what_every_topology_tells():
    return [
        (type(g).__name__, g.topology, g.is_topo, g.rank, g.degrees, g.inoutedges, g.inedges)
        for g in ALL
    ]


def case_inquiries_about_graphs():
    return [
        (
            (g.dims, g.nnodes, g.nedges, g.topo, g.index, g.edges, g.neighbors, g.nneighbors),
            [(g.Get_neighbors(each), g.Get_neighbors_count(each)) for each in range(size)],
            [attempt(g.Get_neighbors, size + 1), attempt(g.Get_neighbors_count, -1)],
        )
        for g in GRAPHS
    ]


def case_inquiries_about_distributed_graphs():
    return [(g.Get_dist_neighbors(), g.Get_dist_neighbors_count()) for g in DIST_GRAPHS]


def case_any_rank_may_give_any_edge():
    graph = comm.Create_dist_graph([after, 0], [2, 1], [rank, rank, before], [rank, 7, 9 + rank])
    sources, destinations, weights = graph.Get_dist_neighbors()
    # Each edge carries its weight, so both ends must list repeated edges in the same order.
    arrived = graph.neighbor_alltoall(weights[1])
    return [
        sorted(zip(ranks, values, strict=True))
        for ranks, values in [(sources, weights[0]), (destinations, weights[1]), (sources, arrived)]
    ]


def case_ways_to_give_no_weights():
    made = [
        comm.Create_dist_graph_adjacent([rank], [rank], MPI.UNWEIGHTED, MPI.UNWEIGHTED),
        comm.Create_dist_graph_adjacent([], [], [], []),
        comm.Create_dist_graph_adjacent(None, None),
        comm.Create_dist_graph_adjacent([MPI.PROC_NULL], [MPI.PROC_NULL]),
        comm.Create_dist_graph([rank], [1], [rank], MPI.UNWEIGHTED),
        comm.Create_dist_graph([], [], [], MPI.WEIGHTS_EMPTY),
    ]
    return [graph.Get_dist_neighbors() for graph in made]


def case_ranks_outside_the_graph_get_a_null():
    given = [([1], [0]), ([0, 1], np.zeros(1, int)), ([0, 0], []), ([0], []), ([], [])]
    made = [comm.Create_graph(index, edges) for index, edges in given]
    mapped = [attempt(comm.Graph_map, index, edges) for index, edges in given[3:]]
    return [(type(g).__name__, g.topo if g else None) for g in made], mapped


def case_a_map_keeps_the_rank():
    return comm.Graph_map(GRAPHS[0].index, GRAPHS[0].edges)


def case_a_duplicate_keeps_the_topology_and_a_split_does_not():
    seen = []
    for graph in GRAPHS[1], DIST_GRAPHS[1]:
        twin = type("Mine", (type(graph),), {})(graph).Dup()
        classes = MPI.Topocomm, MPI.Cartcomm, MPI.Graphcomm, MPI.Distgraphcomm
        seen += [
            (type(twin).__name__, twin.inoutedges, twin.Split().topology, twin.Compare(comm)),
            (MPI.Intracomm(graph).Dup().topology, type(MPI.Comm.fromint(twin.toint())).__name__),
            [attempt(lambda cls=cls, twin=twin: cls(twin).topology) for cls in classes],
        ]
    return seen


def case_neighbours_swap_objects():
    return [
        (g.neighbor_allgather(rank), g.neighbor_alltoall([(rank, i) for i in range(g.outdegree)]))
        for g in ALL
    ]


def swapped(graph, name, sendbuf, recvbuf, forms):
    out, seen = recvbuf[0] if type(recvbuf) is list else recvbuf, []
    for form in forms:
        out[:] = -1
        request = getattr(graph, form.format(name))(sendbuf, recvbuf)
        if type(request) is MPI.Prequest:
            request.Start()
        if request is not None:
            request.Wait()
        seen.append(out.copy())
    return seen


def case_neighbours_swap_buffers():
    seen, forms = [], ("Neighbor_{}", "Ineighbor_{}", "Neighbor_{}_init")
    for graph, count in itertools.product(ALL, (2, 20_000)):
        sources, destinations = graph.inoutedges
        data = np.arange(float(count * (len(destinations) + 1))) + 100_000 * rank
        out, outgoing = np.zeros(count * len(sources)), data[count:]
        counts, own = [1 + source % 2 for source in sources], [1 + rank % 2] * len(destinations)
        places = [2 * i for i in range(len(sources))][::-1]
        uneven = [out, counts, places, MPI.DOUBLE]
        typed = [out, counts, [8 * at for at in places], [MPI.DOUBLE] * len(sources)]
        sent = [data, own, [8 * i for i in range(len(own))], [MPI.DOUBLE] * len(own)]
        seen += [
            swapped(graph, "allgather", data[:count], [out, count], forms),
            swapped(graph, "alltoall", [outgoing, count], [out, count], forms),
            swapped(graph, "allgatherv", data[: 1 + rank % 2], uneven, forms),
            swapped(graph, "alltoallv", [outgoing, own, None, MPI.DOUBLE], uneven, forms),
            swapped(graph, "alltoallw", sent, typed, forms),
        ]
    return seen


def case_bad_use():
    adjacent, general = comm.Create_dist_graph_adjacent, comm.Create_dist_graph
    return [
        attempt(comm.Create_graph, [1] * (size + 1), [0]),
        attempt(adjacent, [size], [rank]),
        attempt(adjacent, [rank], [rank], [1, 2], [1]),
        attempt(adjacent, [rank], [rank], [-1], [1]),
        attempt(adjacent, [rank], [rank], 7, 7),
        attempt(adjacent, [rank], [rank], MPI.WEIGHTS_EMPTY, MPI.WEIGHTS_EMPTY),
        attempt(general, [rank], [1], [rank, rank]),
        attempt(general, [rank], [1, 1], [rank, rank]),
        attempt(general, [rank], [1], [size]),
        attempt(general, [size], [1], [rank]),
        attempt(general, [rank], [1], [rank], [-1]),
        attempt(DIST_GRAPHS[0].neighbor_alltoall, [1, 2]),
        attempt(MPI.Graphcomm().Get_dims),
        attempt(MPI.Distgraphcomm().Get_dist_neighbors),
        attempt(MPI.Graphcomm, comm),
    ]
