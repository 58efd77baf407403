"""Solve a dense system A x = b by LU, and check the answer as HPL does.

phoenix-run -n 2 examples/lu.py --size 8192
phoenix-run -n 2 examples/lu.py --matrix A.mtx --rhs b.csv --out x.npy
"""

import argparse
import json
import os
import socket
import sys
import time

import numpy as np

import phoenix
from phoenix.linalg import LAYOUTS, Matrix, hpl_residual, matmul, read_array, solve


async def make_matrix(args: argparse.Namespace) -> Matrix:
    if args.matrix:
        return await Matrix.load(args.matrix, block=args.block, layout=args.layout)
    return await Matrix.random((args.size, args.size), block=args.block, layout=args.layout)


async def make_rhs(args: argparse.Namespace, a: Matrix) -> np.ndarray:
    if args.rhs:
        return await phoenix.once(read_array, args.rhs)
    if args.matrix:
        return await matmul(a, np.ones(a.shape[1], a.dtype))
    return np.random.default_rng(0).uniform(-0.5, 0.5, a.shape[0])


async def solve_and_check(args: argparse.Namespace) -> bool:
    a = await make_matrix(args)
    b = await make_rhs(args, a)

    # Read the wall clock through `once`, so that a peer that joins later gets the same start time.
    started = await phoenix.once(time.time)
    x = await solve(a, b, overwrite_a=True, precision=args.precision)
    seconds = await phoenix.once(time.time) - started
    peers = len(set(await phoenix.gather(lambda _: (socket.gethostname(), os.getpid()))))

    # Making A again needs half the memory that keeping a copy would.
    residual = await hpl_residual(await make_matrix(args), x, b)
    n, passed = len(x), residual < 16
    gflops = (4 if a.dtype.kind == "c" else 1) * (2 / 3 * n**3 + 3 / 2 * n**2) / seconds / 1e9
    is_mixed = args.precision == "mixed"
    if args.json:
        figures = {"seconds": seconds, "gflops": gflops, "residual": residual, "passed": passed}
        label = {"precision": "mixed"} if is_mixed else {}
        text = json.dumps({"n": n, "block": a.block, "peers": peers, **figures, **label})
    else:
        note = " in mixed precision, which HPL's rules do not allow" if is_mixed else ""
        text = (
            f"n = {n}, block = {a.block}, peers = {peers}: {seconds:.3f} s, "
            f"{gflops:.1f} GFlop/s{note}\n"
            f"residual = {residual:.3g} (must be under 16): {'PASSED' if passed else 'FAILED'}"
        )
    if args.out:
        await phoenix.once(np.save, args.out, x)
    await phoenix.once(print, text)
    return passed


async def main(args: argparse.Namespace) -> bool:
    try:
        return await solve_and_check(args)
    except (ValueError, OSError, MemoryError, np.linalg.LinAlgError) as error:
        # Every peer gets the same exception, so they can still agree to print it once.
        await phoenix.once(lambda text: print(text, file=sys.stderr), f"lu.py: {error}")
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096, metavar="N", help="of a random A")
    parser.add_argument("--block", type=int, metavar="NB", help="the side of a tile")
    parser.add_argument("--layout", choices=["auto", *LAYOUTS], default="auto")
    parser.add_argument(
        "--precision",
        choices=["full", "mixed"],
        default="full",
        help="mixed factors in single precision, and refines x to double",
    )
    parser.add_argument("--matrix", metavar="FILE", help="read A: .mtx, .npy, .npz, .csv, ...")
    parser.add_argument("--rhs", metavar="FILE", help="read b (default: A times ones, or random)")
    parser.add_argument("--out", metavar="FILE.npy", help="write x")
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    args = parser.parse_args()
    if args.out and not args.out.endswith(".npy"):
        parser.error(f"--out writes NumPy's format, so {args.out} must end in .npy")
    sys.exit(0 if phoenix.run(main, args) else 1)
