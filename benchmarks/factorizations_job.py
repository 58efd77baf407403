"""What factorizations.py times: Cholesky or least squares, on Phoenix or by LAPACK."""

import argparse
import ctypes
import sys
import time

import harness
import numpy as np
from scipy.linalg import cython_lapack, lapack

import phoenix
from phoenix import linalg
from phoenix.linalg import Matrix

# SciPy wraps neither GELST nor GETSLS, which are the newer drivers and suit tall matrices.
DRIVERS = "gels", "gelst", "getsls", "gelsy", "gelsd", "gelss"
EPS = np.finfo(float).eps


def positive_definite(i: np.ndarray, j: np.ndarray) -> np.ndarray:
    return 1 / (1 + abs(i - j)) + (i == j)


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape)


def cholesky_figures(n: int, seconds: float, residual: float) -> harness.Figures:
    if not residual < 16:
        raise ArithmeticError(f"a solve with the factor has HPL's residual of {residual}")
    return {"GFlop/s": n**3 / 3 / seconds / 1e9}


def lstsq_figures(n: int, seconds: float, r: np.ndarray, images: np.ndarray) -> harness.Figures:
    """The residual `r` must be orthogonal to `images`, which are the matrix times a few vectors."""
    cosine = np.abs(r @ images / np.linalg.norm(images, axis=0)).max() / np.linalg.norm(r)
    if not cosine < n * EPS:
        raise ArithmeticError(f"the residual is not the least: a cosine of {cosine} is left")
    return {"GFlop/s": (2 * len(r) * n**2 - 2 / 3 * n**3) / seconds / 1e9}


async def cholesky_on_phoenix(n: int, lower: bool) -> harness.Figures:
    a, b = await Matrix.from_function((n, n), positive_definite), uniform(n)
    started = await phoenix.once(time.time)
    factor = await linalg.cholesky(a, lower=lower, overwrite_a=True)
    seconds = await phoenix.once(time.time) - started
    x = await linalg.cho_solve((factor, lower), b)
    a = await Matrix.from_function((n, n), positive_definite)
    return cholesky_figures(n, seconds, await linalg.hpl_residual(a, x, b))


def cholesky_by_lapack(n: int, lower: bool) -> harness.Figures:
    a, b = positive_definite(*np.ogrid[:n, :n]), uniform(n)
    factor = a.copy().T
    started = time.perf_counter()
    factor, _ = lapack.dpotrf(factor, lower=lower, clean=False, overwrite_a=True)
    seconds = time.perf_counter() - started
    x, _ = lapack.dpotrs(factor, b, lower=lower)
    scale = EPS / 2 * n * (a.sum(1).max() * np.abs(x).max() + np.abs(b).max())
    return cholesky_figures(n, seconds, np.abs(a @ x - b).max() / scale)


async def lstsq_on_phoenix(m: int, n: int) -> harness.Figures:
    a, b = await Matrix.random((m, n)), uniform(m)
    started = await phoenix.once(time.time)
    x, *_ = await linalg.lstsq(a, b, overwrite_a=True)
    seconds = await phoenix.once(time.time) - started
    products = await linalg.matmul(await Matrix.random((m, n)), np.c_[x, uniform(n, 3)])
    return lstsq_figures(n, seconds, b - products[:, 0], products[:, 1:])


def call_driver(name: str, a: np.ndarray, b: np.ndarray) -> float:
    """Overwrite the top of `b` with the solution, and give the time, without that to allocate."""
    library = ctypes.CDLL(cython_lapack.__file__)  # a lookup also searches what that links to
    symbols = [each for each in (f"scipy_d{name}_", f"d{name}_") if hasattr(library, each)]
    if not symbols:
        sys.exit(f"SciPy's LAPACK has no D{name.upper()}")
    (m, n), status, rank = a.shape, np.zeros(1, np.intc), np.zeros(1, np.intc)
    problem, cutoff = [m, n, 1, a, m, b, m], np.array([EPS])
    before, after = {
        "gelsy": ([*problem, np.zeros(n, np.intc), cutoff, rank], [status]),
        "gelsd": ([*problem, np.zeros(n), cutoff, rank], [np.zeros(100 * n, np.intc), status]),
        "gelss": ([*problem, np.zeros(n), cutoff, rank], [status]),
    }.get(name, ([np.array(b"N"), *problem], [status]))

    def call(work: np.ndarray, length: int) -> None:
        values = [*before, work, length, *after]
        arrays = [np.array(each, np.intc) if isinstance(each, int) else each for each in values]
        # Fortran takes the length of a string as a last, hidden argument.
        getattr(library, symbols[0])(*(each.ctypes for each in arrays), ctypes.c_size_t(1))
        if status[0]:
            raise ArithmeticError(f"D{name.upper()} ended with the status {status[0]}")

    call(best_length := np.zeros(2), -1)
    work = np.ones(int(best_length[0]))
    started = time.perf_counter()
    call(work, len(work))
    return time.perf_counter() - started


def lstsq_by_lapack(driver: str, m: int, n: int) -> harness.Figures:
    a, b = uniform(n, m).T, uniform(m)
    seconds = call_driver(driver, a.copy("F"), x := b.copy())
    return lstsq_figures(n, seconds, b - a @ x[:n], a @ uniform(n, 3))


async def main(given: argparse.Namespace) -> None:
    if given.what == "lstsq":
        figures = await lstsq_on_phoenix(*given.sizes)
    else:
        figures = await cholesky_on_phoenix(*given.sizes, given.what == "lower")
    await phoenix.once(lambda: harness.report(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["lower", "upper", "lstsq"])
    parser.add_argument("sizes", type=int, nargs="+", help="n, or for lstsq m and n")
    parser.add_argument("--lapack", choices=["potrf", *DRIVERS], help="time this routine instead")
    arguments = parser.parse_args()
    if arguments.lapack is None:
        phoenix.run(main, arguments)
    elif arguments.what == "lstsq":
        harness.report(lstsq_by_lapack(arguments.lapack, *arguments.sizes))
    else:
        harness.report(cholesky_by_lapack(*arguments.sizes, arguments.what == "lower"))
