from unittest.mock import Mock

from phoenix._runtime.inlet import Inlet
from phoenix._transport.frame import REPLICA, STATE, Frame


def test_early_pieces_of_a_move_stay_out_of_a_spare_copy_that_began_after_them():
    peer = Mock(active=False, saver=Mock(incoming={}))
    inlet, piece, block = (
        Inlet(peer),
        Frame(STATE, 0, 0, b"piece", []),
        Frame(REPLICA, 0, 0, b"block", []),
    )
    inlet.on_frame(1, piece)
    peer.saver.incoming[1] = Mock()
    inlet.replay()
    peer.active = True
    inlet.replay()
    inlet.on_frame(1, block)
    peer.handoffs.collect.assert_called_once_with(1, piece)
    peer.saver.collect.assert_called_once_with(1, block)
