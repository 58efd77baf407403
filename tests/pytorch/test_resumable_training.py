"""An unchanged mpi4py program that trains with PyTorch is killed, moved and resumed."""

from pathlib import Path

import pytest

from tests.support import resumable
from tests.support.oracle import needs_open_mpi

# Two ranks, because a sum of two floats is the same in whichever order an MPI adds them.
TRAINING = resumable.Program(
    Path(__file__).parent / "programs/data_parallel.py", 2, steps=150, first_line=r"^epoch 0\b"
)


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_open_mpi
def test_disturbed_training_gives_open_mpis_weights_and_losses(tmp_path):
    resumable.assert_survives(TRAINING, tmp_path)
