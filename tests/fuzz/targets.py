"""The decoders of untrusted bytes. Each may refuse only with our own error, in bounded memory."""

import io
import json
import os
import tracemalloc
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.sparse

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec.pickling import pickle_only_if
from phoenix._protocol.checkpoint_messages import CheckpointSettings, Manifest, Part
from phoenix._protocol.messages import LoopSnapshot, Outcome, Signature
from phoenix._protocol.recovery_plan import RecoveryPlan
from phoenix._protocol.roster import Member, Program
from phoenix._space.vpset import VpSet
from phoenix._storage import checkpoint_format, checkpoint_io
from phoenix._storage.checkpoint_folder import StoredCheckpoint
from phoenix._storage.result_log import ResultLog
from phoenix._storage.results_files import ResultsWriter
from phoenix._transport import framing, handshake
from phoenix._transport.frame import BULK, CALL, DATA, USER, Frame
from phoenix.errors import CheckpointError, ProtocolError
from tests.support.values import Point, Slotted

TOKEN = "4f1d0c7be2a94358a6c1d07e93b5f268"
# A small object costs Python a few hundred bytes, and the wire one.
SLACK_BYTES, BYTES_PER_BYTE = 4 << 20, 1000


@dataclass
class Target:
    decode: Callable[[bytes], None]
    samples: Callable[[], list[bytes]]

    def warm_up(self, data):
        """Have the decoder import what it needs, which must not count as its memory."""
        with suppress(ProtocolError):
            self.decode(data)

    def accepts(self, data):
        tracemalloc.start()  # only here, since it slows the fuzzer's own code severalfold
        try:
            self.decode(data)
            return True
        except (ProtocolError, CheckpointError):
            return False
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < SLACK_BYTES + BYTES_PER_BYTE * len(data), f"it took {peak:,} bytes"


def decode_frames(data):
    """The first byte says how the rest is cut."""
    decoder, step = framing.Decoder(), 1 + sum(data[:1])
    for at in range(1, len(data), step):
        if not decoder.ended:
            decoder.feed(data[at : at + step])


def frame_samples():
    frames = [
        (DATA, Frame(USER, 1, 2**63, b"short", ())),
        (DATA, Frame(CALL, 2, -1, b"body", [memoryview(b"abc"), memoryview(b"")])),
        (BULK, Frame(USER, 3, VpSet.of([1, 5]), b"set", [memoryview(bytes(40))])),
    ]
    streams = [b"".join(map(b"".join, framing.chunks(*each))) for each in frames]
    ending = framing.ack_chunk(7) + framing.GOODBYE
    return [b"\x06" + stream for stream in [*streams, b"".join(streams) + ending]]


def _ends(stance):
    dialler = handshake.Dialler(TOKEN, 1, 2, stance=stance)
    return dialler, handshake.Acceptor(TOKEN, 2, stance=stance)


def _tell(end, data):
    reply = b""
    while data and not end.proved:
        size = end.needed
        assert 0 < size <= _limits.HANDSHAKE_BYTES
        reply, data = reply + end.receive(data[:size]), data[size:]
    return reply


# With fixed nonces a recorded exchange is valid, as far as the keys of TLS.
@mock.patch.object(os, "urandom", bytes)
def decode_handshake(data):
    """The first byte chooses the end, and its stance on TLS."""
    stance, end = divmod(sum(data[:1]) % 6, 2)
    _tell(_ends(stance)[end], data[1:])


@mock.patch.object(os, "urandom", bytes)
def handshake_samples():
    samples = []
    for stance in (handshake.NO_TLS, handshake.WILLING, handshake.WANTS_TLS):
        dialler, acceptor = _ends(stance)
        question, asked, answered = dialler.hello, b"", b""
        while question:
            answer = _tell(acceptor, question)
            asked, answered = asked + question, answered + answer
            question = _tell(dialler, answer)
        assert acceptor.proved
        samples.append(bytes([2 * stance]) + answered + acceptor.welcome())
        samples.append(bytes([2 * stance + 1]) + asked)
    return samples


def decode_value(data):
    """The first byte says whether a buffer comes with the body."""
    buffers = [memoryview(bytearray(16_000))] * (sum(data[:1]) % 2)
    with warnings.catch_warnings(action="ignore"), pickle_only_if(False):
        codec.decode(data[1:], buffers)


def value_samples():
    values = [
        {(1, "a"): {2**70, 1j}, None: [1.5, frozenset([b"x"])]},
        Point(VpSet.range(3, 9), Slotted(True, -1)),
        np.ones(2, [("a", ">i2", (2,)), ("b", "M8[s]")]),
        np.ones((40, 50), order="F"),
        np.array(["ab", "c"]),
        [np.float32(1), np.float64(2), np.int64(3)],
        np.random.default_rng(0),
        np.random.Generator(np.random.Philox(0)),
        *(scipy.sparse.csr_array(np.eye(2)).asformat(name) for name in SPARSE_FORMATS),
    ]
    return [bytes([len(buffers)]) + body for body, buffers in map(codec.encode, values)]


SPARSE_FORMATS = ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]


def decode_checkpoint(data):
    """A line of manifest, which is sealed here so as to pass its checksum, and then a part."""
    line, _, part = data.partition(b"\n")
    _, parts = checkpoint_format.decode_manifest(checkpoint_format.with_checksum(line))
    for receipt in parts.values():
        list(checkpoint_format.read_blocks(io.BytesIO(part), receipt))


def checkpoint_samples():
    part = io.BytesIO()
    receipt = checkpoint_format.write_blocks(part, [b"one", b"", bytes(30)])
    line = checkpoint_format.encode_manifest({"calls": 3}, {"a": receipt}).partition(b"\n")[0]
    return [line + b"\n" + part.getvalue()]


PROGRAM = Program("program.py", "0" * 64, ("an argument",))
BETWEEN_BLOCKS = b"\xc1\xc1"  # msgpack has no use for this byte


class VouchingArchive:
    """Holds one checkpoint, and has no checksums, which would stop nearly every input."""

    def __init__(self, summary=None, record=(), part=()):
        self.folder, self.summary, self.record, self.part = Path("folder"), summary, record, part

    def newest(self, warn):
        return self.stored("checkpoint-00000001")

    def stored(self, name):
        return StoredCheckpoint(name, self.summary, {})

    def read_part(self, stored, file):
        return (memoryview(bytearray(b)) for b in (self.record if file == "record" else self.part))

    def write_part(self, name, file, blocks):
        self.record = [*self.record, *map(bytes, blocks)]

    def commit(self, name, summary, parts):
        self.summary = summary


def decode_resumption(data):
    """A manifest's summary, one block that stands for every part, and the record's blocks."""
    line, *blocks = data.split(BETWEEN_BLOCKS)
    manifest = checkpoint_format.with_checksum(b'{"format": 1, "parts": {}, "summary": %s}' % line)
    archive = VouchingArchive(
        checkpoint_format.decode_manifest(manifest)[0], blocks[1:], blocks[:1]
    )
    plan = RecoveryPlan(1, [Member(0, ("", 0), "", 0, "")], 1, True, [], False)
    with (
        mock.patch.object(checkpoint_io, "CheckpointFolder", lambda folder: archive),
        warnings.catch_warnings(action="ignore"),
        pickle_only_if(False),
    ):
        checkpoint_io.find(plan, CheckpointSettings(folder="folder", resume=True), PROGRAM, print)
        plan.assign_parts()
        record, _ = checkpoint_io.load(plan, "folder", 0)
    record.close()
    assert set(plan.ownership.holders) == {0}


def resumption_samples():
    signature = Signature("once", b"digest", "print", 1)
    parts = {number: Part(vps, 100) for number, vps in enumerate(VpSet.all().split(2))}
    log = ResultLog()
    log.append(Outcome(signature, [b"value"]))
    log.add_snapshot(LoopSnapshot(0, 1, 5, 4, b"item", 1, 0, [], b"state"))
    log.append(Outcome(signature, [], b"error", True))
    archive, manifest = VouchingArchive(), Manifest(7, 6, signature, True, False, parts)
    # The values of the results files may also follow the index in the record, as in format 1.
    ResultsWriter(lambda: nullcontext(log)).write(archive, "", manifest.call)
    results, archive.record = archive.record, []
    checkpoint_io.commit(archive, "", manifest, PROGRAM, {}, {}, CheckpointSettings())
    part = bytes(8) + codec.encode(("owned", VpSet.all()))[0]
    summary = json.dumps(archive.summary).encode()
    return [BETWEEN_BLOCKS.join([summary, part, *archive.record, *results])]


TARGETS = {
    "frame": Target(decode_frames, frame_samples),
    "handshake": Target(decode_handshake, handshake_samples),
    "value": Target(decode_value, value_samples),
    "checkpoint": Target(decode_checkpoint, checkpoint_samples),
    "resumption": Target(decode_resumption, resumption_samples),
}
