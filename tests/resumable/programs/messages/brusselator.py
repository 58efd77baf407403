"""The Brusselator on a periodic 2-D grid.

A Cartesian communicator, derived datatypes, two sets of persistent requests for two swapped
buffers, views, and row communicators. It logs to a CSV and saves a picture every few steps.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

N = 16


def halo_requests(cart, field):
    """Persistent requests that fill the ghost cells of both species."""

    def strip(axis, index):
        shape, start = [2, N, N], [0, 1, 1]
        shape[axis + 1], start[axis + 1] = 1, index
        return [field, 1, MPI.DOUBLE.Create_subarray(field.shape, shape, start).Commit()]

    requests = []
    for axis in range(2):
        low, high = cart.Shift(axis, 1)
        requests += [
            cart.Recv_init(strip(axis, 0), low, tag=2 * axis),
            cart.Recv_init(strip(axis, N + 1), high, tag=2 * axis + 1),
            cart.Send_init(strip(axis, N), high, tag=2 * axis),
            cart.Send_init(strip(axis, 1), low, tag=2 * axis + 1),
        ]
    return requests


def laplacian(f):
    return f[:-2, 1:-1] + f[2:, 1:-1] + f[1:-1, :-2] + f[1:-1, 2:] - 4 * f[1:-1, 1:-1]


def assemble(row, column, block):
    blocks = row.gather(block)
    if row.rank == 0:
        bands = column.gather(np.hstack(blocks))
        return bands and np.vstack(bands)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0)
    args = parser.parse_args()

    world = MPI.COMM_WORLD
    cart = world.Create_cart(MPI.Compute_dims(world.size, 2), periods=[True, True])
    row, column = cart.Sub([False, True]), cart.Sub([True, False])
    now, then = np.zeros((2, N + 2, N + 2)), np.zeros((2, N + 2, N + 2))
    inner, next_inner = now[:, 1:-1, 1:-1], then[:, 1:-1, 1:-1]
    halo, next_halo = halo_requests(cart, now), halo_requests(cart, then)
    noise = np.random.default_rng(cart.coords)
    inner[:] = np.array([1.0, 3.0])[:, None, None] + 0.1 * noise.random((2, N, N))

    if cart.rank == 0:
        (args.out / "frames").mkdir(parents=True)
        table = (args.out / "peaks.csv").open("w", newline="")
        writer = csv.writer(table)
        writer.writerow(["step", "peak"])

    for step in range(args.steps):
        MPI.Prequest.Startall(halo)
        MPI.Request.Waitall(halo)
        u, v = inner
        next_inner[0] = u + 0.02 * (1 - 4 * u + u * u * v + laplacian(now[0]))
        next_inner[1] = v + 0.02 * (3 * u - u * u * v + 8 * laplacian(now[1]))
        next_inner += 1e-4 * noise.standard_normal(next_inner.shape)
        now, then = then, now
        inner, next_inner = next_inner, inner
        halo, next_halo = next_halo, halo

        peak = cart.reduce(float(inner[0].max()), MPI.MAX)
        if cart.rank == 0:
            writer.writerow([step, peak])
        if step % 10 == 0 and (picture := assemble(row, column, inner[0])) is not None:
            print(f"step {step} peak {peak:.4f}")
            header = b"P5 %d %d 255\n" % picture.shape[::-1]
            grey = (60 * picture).clip(0, 255).astype(np.uint8)
            (args.out / "frames" / f"{step:04}.pgm").write_bytes(header + grey.tobytes())
        time.sleep(args.pause)

    for request in halo + next_halo:
        request.Free()
    final = assemble(row, column, inner[1])
    if cart.rank == 0:
        table.close()
        np.save(args.out / "v.npy", final)


if __name__ == "__main__":
    main()
