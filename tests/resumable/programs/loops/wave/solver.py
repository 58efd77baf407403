"""Leapfrog for the wave equation on a ring, with three time levels that are views of one array."""

import time
from dataclasses import dataclass

import numpy as np

exchanges = 0


@dataclass(frozen=True)
class Settings:
    points: int = 40
    dt: float = 0.25
    pause: float = 0.0


class String:
    def __init__(self, comm, settings):
        self.comm = comm.Dup()
        self.settings = settings
        self.levels = np.zeros((3, settings.points + 2))
        self.old, self.now, self.new = self.levels
        x = np.arange(settings.points) + comm.rank * settings.points
        self.old[1:-1] = self.now[1:-1] = 1 / (1 + (x - 30.0) ** 2)
        self.t = 0.0
        self.observers = []

    def exchange(self):
        global exchanges
        exchanges += 1
        up, down = ((self.comm.rank + d) % self.comm.size for d in (1, -1))
        self.now[0] = self.comm.sendrecv(self.now[-2], up, source=down)
        self.now[-1] = self.comm.sendrecv(self.now[1], down, source=up)

    def advance(self):
        u, dt = self.now, self.settings.dt
        self.new[1:-1] = 2 * u[1:-1] - self.old[1:-1] + dt * dt * np.diff(u, 2)
        self.old, self.now, self.new = self.now, self.new, self.old
        self.t += dt

    def run(self, until):
        while self.t < until:
            if self.comm.rank == 0 and self.t % 10 == 0:
                print(f"t = {self.t}")
            self.exchange()
            self.advance()
            for observer in self.observers:
                observer(self)
            time.sleep(self.settings.pause)

    def peak(self):
        return max(self.comm.allgather(float(self.now.max())))

    def gather(self):
        parts = self.comm.gather(self.levels[:, 1:-1])
        return parts and np.hstack(parts)
