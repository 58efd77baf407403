"""The collective operations, written once as coroutines that both drivers can run.

Each takes a new `Channel` as its first argument. Programs call them through a communicator.
"""

from phoenix._comm.collectives.allgather import ALLGATHER, allgather
from phoenix._comm.collectives.allreduce import ALLREDUCE, allreduce
from phoenix._comm.collectives.alltoall import ALLTOALL, alltoall
from phoenix._comm.collectives.barrier import BARRIER, barrier
from phoenix._comm.collectives.bcast import BCAST, bcast
from phoenix._comm.collectives.gather import GATHER, gather
from phoenix._comm.collectives.reduce import REDUCE, reduce
from phoenix._comm.collectives.reduce_ops import Combiner, Op, Reduction
from phoenix._comm.collectives.reduce_scatter import REDUCE_SCATTER, reduce_scatter
from phoenix._comm.collectives.scan import EXSCAN, SCAN, exscan, scan
from phoenix._comm.collectives.scatter import SCATTER, scatter

ALGORITHMS = {
    algorithms.collective: algorithms
    for algorithms in (
        *(BCAST, SCATTER, GATHER, ALLGATHER, ALLTOALL),
        *(REDUCE, ALLREDUCE, REDUCE_SCATTER, SCAN, EXSCAN, BARRIER),
    )
}

__all__ = [
    "ALGORITHMS",
    "Combiner",
    "Op",
    "Reduction",
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "bcast",
    "exscan",
    "gather",
    "reduce",
    "reduce_scatter",
    "scan",
    "scatter",
]
