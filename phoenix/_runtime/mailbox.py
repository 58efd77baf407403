"""Messages that have reached the peer that holds their vps."""

from phoenix._space.vpset import VpSet
from phoenix._transport.frame import CALL, Frame, divided
from phoenix._transport.frame_queue import FrameQueue


class Mailbox:
    """Of two messages from one peer to one vp, the earlier is never parked while the later is
    ready, since phases only rise. So reading `ready` and then `parked` keeps their order."""

    def __init__(self) -> None:
        self.ready = FrameQueue[Frame]()  # the program may receive these now
        self.parked = FrameQueue[Frame]()  # for unowned vps, or from peers further on in main
        self.private = FrameQueue[Frame]()  # for the job-wide call in progress
        self.owned = VpSet.empty()
        self.phase = 0
        self._first_live_phase = 0

    def put(self, frame: Frame) -> None:
        phase = frame.phase
        if frame.kind == CALL:
            if phase >= self.phase:
                self.private.append(frame)
        elif phase > self.phase:
            self.parked.append(frame)
        elif phase < self._first_live_phase:
            return
        elif type(frame.dest) is int:
            (self.ready if frame.dest in self.owned else self.parked).append(frame)
        else:
            owned, unowned = divided(frame, self.owned)
            if owned is not None:
                self.ready.append(owned)
            if unowned is not None:
                self.parked.append(unowned)

    def own(self, vps: VpSet) -> None:
        lost = not self.owned <= vps
        self.owned = vps
        self._sort_again(ready_too=lost)

    def advance(self, *, drop_earlier: bool) -> None:
        """This peer has finished a job-wide call."""
        self.phase += 1
        self.private.close()
        if drop_earlier:
            self._first_live_phase = self.phase
            self.ready.close()
        self._sort_again(ready_too=False)

    def take(self, vps: VpSet) -> FrameQueue[Frame]:
        """Remove the messages for `vps`."""
        taken = FrameQueue[Frame]()
        for queue in (self.ready, self.parked, self.private):
            for _ in range(len(queue)):
                leaving, staying = divided(queue.popleft(), vps)
                if leaving is not None:
                    taken.append(leaving)
                if staying is not None:
                    queue.append(staying)
        self.owned -= vps
        return taken

    def close(self) -> None:
        for queue in (self.ready, self.parked, self.private):
            queue.close()

    def _sort_again(self, *, ready_too: bool) -> None:
        counts = [
            (self.ready, len(self.ready) if ready_too else 0),
            (self.parked, len(self.parked)),
        ]
        if ready_too:
            self.parked = FrameQueue[Frame]()  # what is demoted goes before what was parked
        for queue, count in counts:
            for _ in range(count):
                self.put(queue.popleft())
