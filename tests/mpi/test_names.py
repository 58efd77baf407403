from importlib import import_module
from pathlib import Path

import pytest

from tests.support import oracle

PROGRAM = Path(__file__).parent / "programs/names.py"
TABLE = Path(__file__).parents[2] / "docs/reference/mpi.md"


@oracle.needs_open_mpi
def test_every_name_of_mpi4py_is_there_with_its_parameters():
    (ours,), (theirs,) = (oracle.outcome(PROGRAM, 1, "names", real) for real in (False, True))
    assert len(theirs) > 1000
    assert theirs.keys() - ours.keys() == set()
    assert {name for name in ours.keys() - theirs.keys() if name.startswith("MPI.")} == set()
    vague = {"'left out'", "'unknown'"}
    compared = [name for name in theirs if not {ours[name], theirs[name]} & vague]
    assert len(compared) > 500
    assert {name: ours[name] for name in compared} == {name: theirs[name] for name in compared}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("", "MPI"),
        (".util", ""),
        (".util.dtlib", "from_numpy_dtype to_numpy_dtype"),
        (
            ".util.pkl5",
            "ANY_SOURCE ANY_TAG Comm Intercomm Intracomm Message PROC_NULL Pickle ROOT Request "
            "Status pickle",
        ),
        (".util.sync", "Condition Counter Mutex Semaphore Sequential"),
        (
            ".typing",
            "Aint Bottom BufSpec BufSpecB BufSpecV BufSpecW Buffer Count Displ InPlace Offset "
            "SupportsBuffer SupportsCAI SupportsDLPack TargetSpec TypeSpec",
        ),
    ],
)
def test_what_a_star_import_gives(module, names):
    assert sorted(import_module(f"phoenix.mpi{module}").__all__) == names.split()


def test_the_table_names_all_that_is_left_out():
    from phoenix.mpi._objects.unsupported import LEFT_OUT

    table = TABLE.read_text()
    for feature, owners in LEFT_OUT.items():
        assert feature.lower() in table.lower()
        for owner, names in owners.items():
            if owner is None or f"`{owner.__name__}`" not in table.partition("## Left out")[2]:
                assert [name for name in names.split() if f"{name}`" not in table] == []
