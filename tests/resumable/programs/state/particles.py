"""Particles as objects that are born, die and migrate. A class attribute and a closure count."""

import os
import random
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
rng = random.Random(comm.rank)


class Particle:
    __slots__ = ("age", "name", "parent", "x")
    born = 0

    def __init__(self, x, parent=None):
        Particle.born += 1
        self.name = f"{comm.rank}-{Particle.born}"
        self.x, self.age, self.parent = x, 0, parent and parent.name

    def move(self):
        self.x = (self.x + rng.gauss(0, 0.1)) % comm.size
        self.age += 1


def make_counter():
    count = 0

    def add(n=0):
        nonlocal count
        count += n
        return count

    return add


def remember(particle, seen=[]):  # noqa: B006 - the default is the memory
    if particle is not None:
        seen.append(particle.name)
    return seen


def simulate(steps, pause):
    particles = [Particle(comm.rank + rng.random()) for _ in range(30)]
    tracer = particles[0]  # the same object as in the list, for as long as it stays here
    migrations = make_counter()
    for step in range(steps):
        leaving = [[] for _ in range(comm.size)]
        for p in list(particles):
            p.move()
            if p is tracer:
                continue
            if rng.random() < 0.0007 * len(particles):
                particles.remove(p)
                remember(p)
            elif int(p.x) != comm.rank:
                particles.remove(p)
                leaving[int(p.x)].append(p)
            elif rng.random() < 0.025:
                particles.append(Particle(p.x, parent=p))
        for arrivals in comm.alltoall(leaving):
            particles += arrivals
            migrations(len(arrivals))
        if comm.rank == 0 and step % 50 == 0:
            print(f"step {step} has {len(particles)} particles")
        time.sleep(pause)

    with open(f"particles_{comm.rank}.txt", "w") as f:
        print(Particle.born, migrations(), tracer.age, remember(None), file=f)
        for p in particles:
            print(p.name, p.parent, p.age, p.x, file=f)


simulate(200, float(os.environ.get("PAUSE", 0)))
