"""Intercommunicators and graphs, made before the loop and inside it, with operations left open."""

import os
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size


def joined(alone):
    """An intercommunicator between the rank `alone` and all the others, who are in reverse."""
    others = [each for each in range(size) if each != alone]
    local = world.Split(rank == alone, -rank)
    return local.Create_intercomm(0, world, others[-1] if rank == alone else alone)


early, ring = joined(0), world.Create_dist_graph_adjacent([before], [after], [2], [3])
late = graph = links = summing = swapping = None
mine, theirs, edges = np.zeros(1), np.zeros(1), np.zeros(3)
receives, log = [], []

for step in range(200):
    if step % 50 == 0 and rank == 0:
        print("step", step)
    time.sleep(PAUSE)
    if step % 40 == 2:
        if late:
            summing.Free()
            late.Free()
        late = joined(step % size)
        summing = late.Allreduce_init(mine, theirs)
        neighbours = [each % size for r in range(size) for each in (r + 1, r, r - 1)]
        graph = world.Create_graph(range(3, 3 * size + 1, 3), neighbours)
        swapping = graph.Neighbor_allgather_init(mine, edges)
        links = world.Create_dist_graph([rank], [2], [after, after], [step, step])
    mine[0] = step * (rank + 1)
    if late:
        for request in (summing, swapping):
            request.Start()
            request.Wait()
        merged = late.Merge()
        log.append((theirs[0], *edges, late.rank, late.size, merged.rank, late.allgather(rank)))
        log.append((graph.topo, links.Get_dist_neighbors(), links.neighbor_alltoall([rank, step])))
        merged.Free()
    # Tag 1 waits as an open receive, and tag 2 as an unmatched message.
    remote = range(early.remote_size)
    if step:
        for other in remote:
            early.send((step, rank), other, 1)
        statuses = [MPI.Status() for _ in remote]
        log.append((MPI.Request.waitall(receives, statuses), [each.source for each in statuses]))
        log.append([early.recv(None, other, 2) for other in remote])
    if step < 199:
        receives = [early.irecv(None, other, 1) for other in remote]
        for other in remote:
            early.send(step * rank, other, 2)
    log.append((early.bcast(step, 0 if rank else MPI.ROOT), ring.neighbor_allgather(step + rank)))

with open(f"log{rank}.txt", "w") as file:
    print(*log, sep="\n", file=file)
