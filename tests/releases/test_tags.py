"""Checkpoints name Phoenix's classes, functions and task actions by tags that never change."""

import dataclasses
import importlib
import json
import re
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest

import phoenix
from phoenix import _tags
from phoenix._codec import fingerprint, object_graph, pickling, user_classes
from phoenix._codec.exceptions import pack_exception, unpack_exception
from phoenix._codec.packed_value import pack, unpack
from phoenix.linalg._dataflow import Dataflow
from tests.releases import stored_values
from tests.support import surface
from tests.support.simulated import simulate

HERE = Path(__file__).parent
FIRST_RELEASE = json.loads((HERE / "first_release.json").read_text())
VALUES = stored_values.sendable() | stored_values.only_picklable()

# Tags may be added here, but never changed or removed. Each is `phoenix.<key>:<name>`.
TAGS = {
    "codec.graph": "array bit_generator empty_cell function local_class outside_object "
    "registered_instance set_all set_attributes set_tensor_attributes subclass_instance tensor "
    "view_of_objects",
    "checkpoints": "Checkpoint load_checkpoint",
    "cluster": "Cluster",
    "collectives.channel": "SentAside",
    "collectives.operations": "Reduction",
    "files": "BinaryFile TextFile open",
    "linalg.capacity": "_describe",
    "linalg.cholesky": "cho_factor cho_solve cholesky",
    "linalg.expressions": "Expression Operators PendingArray diagonal eye norm sum",
    "linalg.files": "read_array",
    "linalg.grid": "Grid",
    "linalg.layouts": "Layout",
    "linalg.matrix": "Matrix Operand _agree_to_free",
    "linalg.products": "hpl_residual matmul",
    "linalg.qr": "lstsq qr",
    "linalg.solvers": "Factors SlogdetResult inv lu_factor lu_solve slogdet solve",
    "linalg.tiles": "Tiles existing_tiles",
    "linalg.triangular": "solve_triangular",
    "ranks.comm": "Comm SplitChoice",
    "ranks.mailbox": "Wildcard",
    "ranks.rank": "Rank",
    "ranks.request": "Request",
    "ranks.run": "run_ranks",
    "resumable": "Unsaved allocation anchor_or_new buffer c_data cell container definition "
    "dict_iterator file instance memory_view rebuilt refill_container refill_figure "
    "refill_instance",
    "resumable.files": "_FolderEntry _FolderScan",
    "resumable.mpi": "buffer_with_gaps closed_file comm_state context errhandler file file_access "
    "file_context file_state finished graph_comm_state group handle inter_context "
    "message_state predefined receive refill_file request_state send send_receive "
    "window",
    "runtime.api": "P_broadcast P_get_assigned_vps P_recv P_send P_set_assigned_vps "
    "P_recv_many P_send_many leave log pinned progress safe_point",
    "runtime.farm": "map",
    "runtime.hooks": "Operation add_hook remove_hook",
    "runtime.jobwide": "gather messages once",
    "runtime.process": "run",
    "runtime.steps": "StandIn steps",
    "runtime.store": "Store",
    "space.keys": "vp_of",
    "space.vpset": "VpSet",
    "testing.run": "run",
    "wire.codec.writer": "register_type",
}
# The tags of the actions of each matrix operation.
ACTIONS = {
    "add compute",
    "apply_panel broadcast_panel come_home fetch gather_chunk multiply open request_panel "
    "send_home send_part set_out store subtract visit",
    "check",
    "choose_pivots elect eliminate exchange exchange_pivot_rows factor_panel finish_panel load "
    "load_column nominate offer_candidates report_pivots report_step send_sums solve_for_u "
    "solve_top subtract_product update",
    "choose_pivots exchange_pivot_rows finish_panel load_column offer_candidates report_pivots "
    "send_sums solve_for_u subtract_product",
    "come_home fetch multiply open set_out store subtract visit",
    "cut fetch issue place retire",
    "divide factor load mirror norm update",
    "enter leave merge process send split write",
    "enter leave process send write",
    "factor_panel load report_step update",
    "fetch issue place retire",
    "fill",
    "hand_in",
    "map",
    "multiply release send_across send_down",
}


def pickled(value):
    return object_graph.ObjectGraph(value, origin=value).saved()[0]


def is_untagged(definition):
    """Whether it is Phoenix's own, and would be stored under a name that a move could change."""
    module = getattr(definition, "__module__", None) or ""
    is_private = module.startswith("phoenix.") and module != "phoenix.errors"
    return is_private and not _tags.tag_of(module, definition.__qualname__)


def test_the_tags_are_as_listed():
    stored_values.definitions()  # imports every public name
    importlib.import_module("phoenix._resumable.program")  # which only a rank's process imports
    listed = {f"phoenix.{key}:{name}" for key, names in TAGS.items() for name in names.split()}
    assert set(_tags.TAGGED) == listed


def test_the_tags_of_actions_are_as_listed():
    def kinds(base):
        for kind in base.__subclasses__():
            yield from [kind, *kinds(kind)]

    ours = [kind for kind in kinds(Dataflow) if kind.__module__.startswith("phoenix")]
    assert {" ".join(sorted(kind._methods)) for kind in ours if kind._methods} == ACTIONS


def test_every_public_definition_has_a_tag():
    assert not [name for name, each in stored_values.definitions().items() if is_untagged(each)]


def test_no_call_or_message_between_ranks_holds_an_untagged_name(monkeypatch, tmp_path):
    """A job that can recover takes the digest of every message that a rank sends in `setup`."""
    named, digest = set(), fingerprint._digest

    def noting(value, ancestors):
        named.add(value if hasattr(value, "__qualname__") else type(value))
        return digest(value, ancestors)

    monkeypatch.setattr(fingerprint, "_digest", noting)
    monkeypatch.chdir(tmp_path)
    simulate(surface.every_call, recover=True)
    assert phoenix.log in named
    assert not list(filter(is_untagged, named))
    assert _tags.TAGGED["phoenix.ranks.comm:SplitChoice"] in named


def test_digests_are_those_of_the_first_release():
    values = VALUES | stored_values.definitions() | stored_values.errors()
    digests = FIRST_RELEASE["digests"]
    assert {name: fingerprint.fingerprint(values[name]).hex() for name in digests} == digests


@pytest.mark.parametrize("name", FIRST_RELEASE["packed"])
def test_a_value_is_stored_as_the_first_release_stored_it(name):
    stored = bytes.fromhex(FIRST_RELEASE["packed"][name])
    assert pack(VALUES[name]) == stored
    assert unpack(stored) == VALUES[name]


@pytest.mark.parametrize("name", FIRST_RELEASE["exceptions"])
def test_an_exception_is_stored_as_the_first_release_stored_it(name):
    stored, error = bytes.fromhex(FIRST_RELEASE["exceptions"][name]), stored_values.errors()[name]
    assert pack(pack_exception(error, "peer 0")) == stored
    assert type(unpack_exception(unpack(stored))) is type(error)


@pytest.mark.parametrize("name", FIRST_RELEASE["pickles"])
def test_a_pickle_of_the_first_release_loads(name):
    assert repr(pickling.loads(bytes.fromhex(FIRST_RELEASE["pickles"][name]))) == repr(VALUES[name])


@pytest.mark.parametrize("name", VALUES)
def test_a_new_pickle_names_no_module_that_could_move(name):
    data = pickled(VALUES[name])
    assert re.findall(rb"phoenix[\w.]*?\._[a-z]+", data) == [b"phoenix._tags"]
    assert repr(pickling.loads(data)) == repr(VALUES[name])


def test_a_pickle_loads_in_a_process_that_has_imported_none_of_its_classes():
    values = [value for name, value in VALUES.items() if name != "nested"]
    code = "from phoenix._codec.packed_value import *; print(len(unpack(open(0, 'rb').read())))"
    output = subprocess.check_output([sys.executable, "-c", code], input=pack(deque(values)))
    assert int(output) == len(values)


def test_a_renamed_and_moved_class_reads_its_old_bytes_and_keeps_its_digest(monkeypatch):
    monkeypatch.setattr(_tags, "_tags", dict(_tags._tags))
    tag = "phoenix.example:Point"

    def define(module, name):
        cls = dataclasses.make_dataclass(name, ["x", "y"])
        cls.__module__ = module
        monkeypatch.setitem(_tags.TAGGED, tag, cls)  # so that the entry is removed afterwards
        return _tags.stored_as(tag)(cls)

    before = define("phoenix._here", "Point")(1, 2)
    stored, data, digest = pack(before), pickled(before), fingerprint.fingerprint(before)
    del user_classes.builders[tag]  # as in a new process
    after = define("phoenix._there", "Position")(1, 2)
    assert unpack(stored) == pickling.loads(data) == after != before
    assert (pack(after), fingerprint.fingerprint(after)) == (stored, digest)


@pytest.mark.slow
def test_a_release_with_other_private_names_resumes_an_old_checkpoint(jobs):
    """The checkpoint was taken in the middle of an LU, so it holds waiting tasks."""
    modules = ["_layouts", "_capacity", "_lu"]
    names = [*modules, "_describe_share", "select_candidates", "apply_pivots", "exchange_rows"]
    copy = jobs.folder / "release/phoenix"
    shutil.copytree(surface.PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # Reversed, the files of a folder come before the folder.
    for path in sorted((copy / "linalg").rglob("*"), reverse=True):
        if path.is_file():
            text = re.sub(rf"\b({'|'.join(names)})\b", r"\1_renamed", path.read_text())
            text = re.sub(r"(?<=def )update(?=\()|(?<=self\.)update\b", "update_renamed", text)
            path.write_text(text)
        if path.stem in modules:
            path.rename(path.with_stem(path.stem + "_renamed"))
    jobs.env["PYTHONPATH"] = str(copy.parent)
    code = "from phoenix.linalg import Layout; print(Layout.__module__)"
    probe = jobs.spawn(sys.executable, "-c", code)
    assert probe.wait() == 0 and probe.stdout.strip() == "phoenix.linalg._layouts_renamed"

    saved = shutil.copytree(HERE / "format1/cyclic-2d", jobs.folder / "saved")
    job = jobs.run("-n", 2, "--checkpoint-dir", saved, "--resume", HERE / "format1/program.py")
    result = json.loads(job.stdout)
    assert (result["begun in"], result["cyclic-2d"]) == ("cyclic-2d", True)
