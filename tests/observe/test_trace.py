from unittest.mock import Mock

from phoenix._observe.trace import TraceBatch, Tracer


def test_a_joiner_that_leaves_while_it_looks_for_the_file_loses_no_lines(tmp_path):
    observer, peer = Mock(), Mock()
    peer.me, peer.membership.roster.leader = 1, 0
    tracer = Tracer(observer, str(tmp_path / "on another host"), "job", is_founder=False)
    tracer.began(peer)
    tracer._batches.append(b"last words")
    tracer._file.add = lambda *_, **__: bool(tracer.flush_to_leader())
    tracer._write()
    peer.dispatcher.tell.assert_any_call(0, TraceBatch(b"last words"))
