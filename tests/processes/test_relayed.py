import json
import signal
import socket

import pytest

from tests.support.programs import finish, join, start_counter


@pytest.mark.slow
def test_peers_that_cannot_be_dialled_join_and_outlive_their_relay(jobs):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = ["--listen", "127.0.0.1", "--advertise", f"127.0.0.1:{closed.getsockname()[1]}"]
        first = start_counter(jobs, 1)
        hidden = [join(jobs, *nowhere), join(jobs, *nowhere)]
        jobs.wait_for_members(3)
        spare = join(jobs)
        jobs.wait_for_members(4)
        first.signal(signal.SIGTERM)
        assert first.wait() == 0
        jobs.wait_for_members(3)
        (link,) = json.loads(jobs.phoenix("status", "--json", jobs.job_file).stdout)["relayed"]
        assert ({link["from"], link["to"]}, link["via"]) == ({1, 2}, [3])
        assert "by way of peer 3" in jobs.phoenix("status", jobs.job_file).stdout
        finish(jobs, first, *hidden, spare)
