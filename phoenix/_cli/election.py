"""Which of the launchers behind one DNS name starts the job. No I/O: see discovery.py.

A launcher surveys the name's addresses, and everybody that those have lately been asked by.
- It starts the job only if it is among the addresses, all that it surveyed are waiting, they are
  at least `quorum`, it has the lowest name of them, and nobody else has asked it meanwhile.
- Of two launchers whose surveys share a third, the later to ask the third hears of the other, and
  asks it too. Either that one has started the job, or it now knows of both, and only one is lowest.
- Surveys share a launcher if the name's addresses only grow, however late each launcher sees them,
  and in any case if `quorum` is more than half of all the launchers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from phoenix._address import Address

WAITING, RUNNING = "waiting", "running"  # any other state is the job file's word for its end


@dataclass(frozen=True)
class Answer:
    name: str
    state: str
    askers: list[str]  # hosts
    addresses: list[Address]  # of the job's peers


@dataclass
class Election:
    name: str  # random
    quorum: int
    memory_s: float  # an asker that has not asked again by then is forgotten
    state: str = WAITING
    addresses: list[Address] = field(default_factory=list)
    _askers: dict[str, float] = field(default_factory=dict)

    def answer(self, name: str, host: str, now: float) -> Answer:
        if name != self.name:
            self._askers[host] = now
        return Answer(self.name, self.state, self.askers(now), self.addresses)

    def askers(self, now: float) -> list[str]:
        self._askers = {host: at for host, at in self._askers.items() if now - at < self.memory_s}
        return list(self._askers)

    def unasked(
        self, listed: set[str], survey: Mapping[str, Answer | None], now: float
    ) -> set[str]:
        heard = (host for answer in survey.values() if answer for host in answer.askers)
        return {*listed, *self.askers(now), *heard} - survey.keys()

    def obstacle(self, listed: set[str], survey: Mapping[str, Answer | None], now: float) -> str:
        """What keeps this launcher from starting the job. If nothing, start it before answering."""
        answers = {host: answer for host, answer in survey.items() if answer}
        names = {answer.name for answer in answers.values()}
        if silent := sorted(survey.keys() - answers.keys()):
            return f"no launcher with this token answers at {', '.join(silent)}"
        if not any(host in listed and answer.name == self.name for host, answer in answers.items()):
            return "this machine is not among its addresses"
        if len(names) < self.quorum:
            return f"{len(names)} of {self.quorum} launchers are there"
        is_settled = all(answer.state == WAITING for answer in answers.values())
        if self.unasked(listed, survey, now) or not is_settled or min(names) != self.name:
            return "another launcher is to start the job"
        return ""
