"""Makes the shared memory of `Win.Allocate_shared`."""

import ctypes
import mmap
import os
import secrets

from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import allgather_values
from phoenix.mpi._data.memory import NO_BYTES
from phoenix.mpi._objects.errors import ERR_RMA_SHARED, MPIError

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def share(comm: CommBase, nbytes: int) -> memoryview:
    """Collectively map one piece of memory into all the ranks, which must be on one host.

    Rank 0 makes an anonymous file, so nothing is left behind however the job ends. The other ranks
    open it through rank 0's entry in /proc. If any rank fails, all of them raise.
    """
    context = comm._context
    hosts = sorted({context.driver.hosts[member] for member in context.members})
    if len(hosts) > 1:
        raise MPIError(
            ERR_RMA_SHARED,
            f"ranks on {' and '.join(hosts[:2])} cannot share memory; "
            "use comm.Split_type(MPI.COMM_TYPE_SHARED)",
        )
    if not nbytes:
        return NO_BYTES
    made, offer, view, problem = None, None, NO_BYTES, ""
    try:
        try:
            if context.rank == 0:
                name = f"phoenix-window-{secrets.token_hex(8)}"
                made = _memory_file(name)
                os.ftruncate(made, nbytes)
                offer = f"/proc/{os.getpid()}/fd/{made}", name
        except OSError as error:
            problem = f"rank 0 cannot make {nbytes} bytes of shared memory: {error}"
        offer = allgather_values(comm, "Win.Allocate_shared()", offer)[0]
        try:
            view = _mapped(offer[0], offer[1], nbytes) if offer else view
        except OSError as error:
            problem = f"rank {context.rank} cannot map rank 0's memory: {error}"
        problems = allgather_values(comm, "Win.Allocate_shared()", problem)
    finally:
        if made is not None:
            os.close(made)
    if any(problems):
        raise MPIError(ERR_RMA_SHARED, next(filter(None, problems)))
    return view


def _memory_file(name: str) -> int:
    """`os.memfd_create`, which a Python built for an old C library lacks, as conda's is."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("this system has no memfd_create")
    descriptor: int = create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _mapped(path: str, name: str, nbytes: int) -> memoryview:
    if name not in os.readlink(path):  # in another container, that number is another process
        raise OSError("the two are in different process namespaces")
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), nbytes))
