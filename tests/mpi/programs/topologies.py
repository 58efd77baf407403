"""Cartesian topologies."""

import numpy as np
from cases import attempt
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
GRIDS = [
    comm.Create_cart(MPI.Compute_dims(size, len(periods)), periods)
    for periods in ([True], [False], [True, False], [False, True, True])
]


def case_compute_dims():
    bad = [(12, [0, 5]), (0, 2), (4, [2, 1]), (4, [-1, 0])]
    return (
        [MPI.Compute_dims(nodes, dims) for nodes in range(1, 400) for dims in (1, 2, 3, [0, 1, 0])],
        [attempt(MPI.Compute_dims, *each) for each in bad],
    )


def case_inquiries():
    return [
        (g.topo, g.dim, g.ndim, g.dims, g.periods, g.coords, g.topology, g.is_topo, g.inoutedges)
        for g in GRIDS
    ]


def case_coordinates():
    return [
        (
            [grid.Get_cart_rank(grid.Get_coords(each)) for each in range(size)],
            attempt(grid.Get_cart_rank, [-1] * grid.dim),
            [grid.Shift(axis, step) for axis in range(grid.dim) for step in (-1, 0, 1, 5)],
        )
        for grid in GRIDS
    ]


def case_rows_and_columns():
    subs = [GRIDS[2].Sub(remain) for remain in ([True, False], [False, True], [1, 1], [0, 0])]
    return [(type(sub).__name__, sub.topo, sub.allgather(rank)) for sub in subs]


def case_ranks_outside_the_grid_get_a_null():
    grid = comm.Create_cart(dims=[max(size - 1, 1)], periods=True, reorder=False)
    too_large = attempt(comm.Create_cart, [size + 1])
    return grid == MPI.COMM_NULL, grid.topo if grid else None, too_large


def case_a_duplicate_keeps_the_topology_and_a_split_does_not():
    class Mine(MPI.Cartcomm):
        pass

    twin = Mine(GRIDS[2]).Dup()
    facts = type(twin).__name__, twin.topo, twin.Split().is_topo, attempt(MPI.Cartcomm, comm)
    return facts, MPI.Intracomm(twin).topology, comm.Cart_map([size])


def case_neighbours_swap_objects():
    return [
        (g.neighbor_allgather(rank), g.neighbor_alltoall([(rank, i) for i in range(g.outdegree)]))
        for g in GRIDS
    ]


def case_neighbours_swap_buffers():
    seen = []
    for grid in GRIDS:
        sides = grid.indegree
        data, outs = np.arange(2.0 * sides) + 100 * rank, np.full((4, 2 * sides), -1.0)
        grid.Neighbor_allgather(data[:2], outs[0])
        grid.Ineighbor_allgatherv(data[:1], [outs[1], 1, 2, MPI.DOUBLE]).Wait()
        grid.Neighbor_alltoall(data, outs[2])
        grid.Neighbor_alltoallv([data, (1, 2)], [outs[3], [1] * sides])
        seen.append(outs)
    return seen
