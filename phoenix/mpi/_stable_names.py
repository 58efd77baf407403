"""The permanent module names of MPI's classes and functions, as pickles and tracebacks show them.

A pickle refers to a class or function by its module and name, so moving a definition would break
the pickles that users have saved. As with the tags of `phoenix._tags`, each definition therefore
keeps the module name that the first release gave it, whichever file holds it. Plain `pickle` has to
be able to import those names, so each is a placeholder in `sys.modules` that loads on first use.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

# The names that each placeholder module offers. Entries may be added, but never changed.
_NAMES = {
    "_absent": "Distgraphcomm File Graphcomm Intercomm Session",
    "_attachment": "Attach_buffer BufferAutomaticType Detach_buffer Flush_buffer Iflush_buffer",
    "_comm": "Comm Intracomm",
    "_datatypes": "Datatype _remake",
    "_environment": """
        Finalize Get_library_version Get_processor_name Get_version Init Init_thread Is_finalized
        Is_initialized Is_thread_main Pcontrol Query_thread Wtick Wtime get_vendor
    """,
    "_errors": """
        Add_error_class Add_error_code Add_error_string Exception Get_error_class Get_error_string
        Unsupported _rebuild
    """,
    "_grequest": "Grequest",
    "_groups": "Group",
    "_handles": "Errhandler _constant",
    "_info": "Info",
    "_memory": """
        Aint_add Aint_diff Alloc_mem BOTTOM BottomType Free_mem Get_address IN_PLACE InPlaceType
        buffer
    """,
    "_message": "Message",
    "_ops": "Op",
    "_pickling": "Pickle",
    "_request": "Prequest Request",
    "_settings": "Rc get_config get_include profile",
    "_status": "Status",
    "_topology": "Cartcomm Compute_dims Topocomm",
    "_window": "Win",
}


class _Placeholder(ModuleType):
    """A module with no file of its own, which gets its contents when `_namespace` is imported."""

    def __getattr__(self, name: str) -> Any:
        if name in _NAMES[self.__name__.rpartition(".")[2]].split():
            import_module("phoenix.mpi._namespace")
        return super().__getattribute__(name)


def register() -> None:
    """Make the permanent module names importable, without importing any definition."""
    for module in _NAMES:
        sys.modules.setdefault(f"phoenix.mpi.{module}", _Placeholder(f"phoenix.mpi.{module}"))


def assign(namespace: Mapping[str, Any]) -> None:
    """Put each definition in its placeholder module, and make that its `__module__`."""
    for module, names in _NAMES.items():
        placeholder = sys.modules[f"phoenix.mpi.{module}"]
        for name in names.split():
            definition = namespace[name]
            setattr(placeholder, name, definition)
            if isinstance(definition, type):  # `inspect` finds a class's source by its module
                placeholder.__file__ = sys.modules[definition.__module__].__file__
            if callable(definition):
                definition.__module__ = placeholder.__name__
