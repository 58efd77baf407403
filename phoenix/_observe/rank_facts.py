"""What `phoenix status`, `top` and `stacks` show of one rank's process in a resumable job."""

import sys
import threading
import time
from typing import Any

from phoenix._comm.blocking.driver import BlockingDriver
from phoenix._observe.link_kinds import own_links
from phoenix._observe.memory import resident_bytes
from phoenix._observe.stacks import program_frames_of
from phoenix._transport.interface import Transport


def describe_this_rank(transport: Transport, driver: BlockingDriver) -> dict[str, Any]:
    """Return the facts that the rank sends its peer with each answer to a survey."""
    stats = transport.stats()
    traffic = stats.traffic.values()
    with driver.lock:
        waits, unread = driver.engine.describe_waits(), driver.endpoint.count_unexpected()
    return {
        "doing": waits or "runs",
        "frames": program_frames_of(sys._current_frames().get(threading.main_thread().ident or 0)),
        "cpu_s": time.process_time(),
        "memory_bytes": resident_bytes(),
        "links": own_links(stats),
        "mailbox": unread,
        "sent_bytes": sum(sent for sent, _ in traffic),
        "received_bytes": sum(received for _, received in traffic),
    }
