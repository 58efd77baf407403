"""MPI-style programs whose ranks can move between peers: `Rank`, its scheduler and its state.

Their messages go through the communicator core and its async driver, in `phoenix._comm`.
"""

from phoenix._comm.matching import ANY
from phoenix._ranks.comm import Comm
from phoenix._ranks.rank import Rank
from phoenix._ranks.request import Request
from phoenix._ranks.run import run_ranks

__all__ = ["ANY", "Comm", "Rank", "Request", "run_ranks"]
