"""The names of mpi4py 4 that are not supported. Each exists, and raises an error when it is used.

A program that only mentions such a name, in an annotation or an `isinstance` test, therefore still
runs.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from phoenix.mpi._communicators.comm import Comm, Intercomm, Intracomm
from phoenix.mpi._communicators.request import Prequest
from phoenix.mpi._data.datatypes import Datatype
from phoenix.mpi._objects.errors import unsupported
from phoenix.mpi._objects.groups import Group
from phoenix.mpi._objects.handles import Handle, predefine
from phoenix.mpi._objects.status import Status


class Session(Handle):
    """MPI 4's session handle. Only the null handle exists."""

    _NULL = "SESSION_NULL"


SESSION_NULL = predefine(Session(), "SESSION_NULL")

_BUFFERS = "Attach_buffer Detach_buffer Flush_buffer Iflush_buffer"
_HANDLERS = "Create_errhandler Get_errhandler Set_errhandler Call_errhandler"

# The unsupported names, by feature and then by the class that has them (None for the module).
# A leading dot marks a property.
LEFT_OUT: dict[str, dict[type | None, str]] = {
    "spawning and connecting processes": {
        None: "Open_port Close_port Publish_name Unpublish_name Lookup_name",
        Comm: "Join",
        Intracomm: "Spawn Spawn_multiple Accept Connect",
    },
    "sessions": {
        Session: f"""
            Init Finalize Get_info Get_num_psets Get_nth_pset Get_pset_info Create_group
            {_BUFFERS} {_HANDLERS}
        """,
        Intracomm: "Create_from_group",
        Intercomm: "Create_from_groups",
        Group: "Create_from_session_pset",
    },
    "partitioned communication": {
        Comm: "Psend_init Precv_init",
        Prequest: "Pready Pready_range Pready_list Parrived",
    },
    "fault tolerance": {
        Comm: "Revoke Is_revoked Get_failed Ack_failed Agree Iagree Shrink Ishrink"
    },
    "a communicator's own send buffer": {Comm: _BUFFERS},
    "external data representations": {
        None: "Register_datarep",
        Datatype: "Pack_external Unpack_external Pack_external_size",
    },
    "interfaces to C and Fortran": {
        None: "Get_abi_version Get_abi_info Get_abi_fortran_info _handleof _sizeof",
        Datatype: "Create_f90_integer Create_f90_real Create_f90_complex",
        Status: "py2f f2py tomemory",
    },
    "hardware inquiries": {None: "Get_hw_resource_info"},
    "removing error codes": {None: "Remove_error_class Remove_error_code Remove_error_string"},
}


def _refusing(name: str, feature: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise unsupported(f"MPI.{name} ({feature})")

    return refuse


def _define_all() -> None:
    """Add a function, method or property that raises the error, for each name in `LEFT_OUT`."""
    for feature, owners in LEFT_OUT.items():
        for owner, names in owners.items():
            for marked in names.split():
                name = marked.lstrip(".")
                if owner is None:
                    globals()[name] = _refusing(name, feature)
                    __all__.append(name)
                else:
                    refuse = _refusing(f"{owner.__name__}.{name}", feature)
                    setattr(owner, name, refuse if name == marked else property(refuse))


__all__ = ["SESSION_NULL", "Session"]
_define_all()
