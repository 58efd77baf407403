"""HPL as a rival: build it, tune it, and time it with shared memory.

The source is that of HPC Challenge, which Debian distributes. Its own program spends minutes on
other tests first, so `build` links the same HPL to a `main` that calls nothing else.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness

MAIN = """\
#include "hpl.h"
void HPCC_Defaults() { MPI_Abort(MPI_COMM_WORLD, 2); } /* called on bad input */
int main(int argc, char **argv) {
    HPL_RuntimeData best = {0};
    int failed = 0;
    MPI_Init(&argc, &argv);
    HPL_main(argc, argv, &best, &failed);
    MPI_Finalize();
    return failed;
}
"""

INPUT = """\
HPLinpack benchmark input file
The format is positional
unused        output file
8             write to hpccoutf.txt
1             number of sizes
{n}           N
1             number of block sizes
{block}       NB
0             row-major process mapping
1             number of grids
{rows}        P
{columns}     Q
{threshold}   residual threshold; a negative one skips the check
1             number of panel factorisations
2             right-looking
1             number of stopping criteria
{leaf}        NBMIN
1             number of panel divisions
2             NDIV
1             number of recursive factorisations
2             right-looking
1             number of broadcasts
0             ring
1             number of look-ahead depths
{depth}       DEPTH
2             mixed swapping
64            swapping threshold
{plain}       L1 is not transposed
{plain}       U is not transposed
1             equilibration
8             alignment
"""

ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # NumPy asks for huge pages, so HPL's malloc should too.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Tuning:
    block: int
    depth: int = 1
    rows: int = 1  # of the grid of two processes
    leaf: int = 4
    transposed: bool = False

    def __str__(self) -> str:
        grid = f"{self.rows} x {2 // self.rows}"
        form = ", transposed" if self.transposed else ""
        return f"{grid}, NB {self.block}, depth {self.depth}, NBMIN {self.leaf}{form}"


def finalists(n: int) -> tuple[Tuning, Tuning]:
    """The best that `tune` found with look-ahead and without, which noise does not separate."""
    if n < 4096:
        return Tuning(96, depth=1, leaf=16, transposed=True), Tuning(96, depth=0)
    return Tuning(192, depth=1), Tuning(256, depth=0, leaf=16, transposed=True)


def flops(n: int) -> float:
    """What HPL credits a solve with."""
    return 2 / 3 * n**3 + 3 / 2 * n**2


def solve(
    program: Path, n: int, tuning: Tuning, *, check: bool = True, bind: bool = True
) -> harness.Figures:
    """One solve on two processes."""
    text = INPUT.format(
        n=n,
        block=tuning.block,
        rows=tuning.rows,
        columns=2 // tuning.rows,
        threshold=16.0 if check else -16.0,
        leaf=tuning.leaf,
        depth=tuning.depth,
        plain=int(not tuning.transposed),
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hpccinf.txt").write_text(text)
        results = Path(folder, "hpccoutf.txt")
        results.touch()
        command = [
            *harness.mpiexec(2, shared_memory=True),
            "--bind-to",
            "core" if bind else "none",
            str(program.resolve()),
        ]
        done = subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT, check=False)
        output = results.read_text()
    row = re.search(rf"^WR\S+ +{n} +{tuning.block} .* (\S+)$", output, re.MULTILINE)
    if done.returncode or row is None or (check and "PASSED" not in output):
        sys.exit(f"HPL did not solve n = {n} with {tuning}:\n{output}")
    rate = float(row[1])  # HPL prints this with more digits than its time
    return {"GFlop/s": rate, "seconds": flops(n) / rate / 1e9}


def build(source: Path, blas: Path, program: Path) -> None:
    files = [*source.glob("hpl/src/*/*.c"), *source.glob("hpl/testing/*/*.c")]
    if not files:
        sys.exit(f"{source} has no hpl/src; give the unpacked source of HPC Challenge 1.5")
    command = [harness.script("mpicc"), "-O3", "-march=native", "-w", "-DHPL_CALL_CBLAS"]
    command += [f"-I{source}/hpl/include", f"-I{source}/include", *map(str, files)]
    command += [str(blas), f"-Wl,-rpath,{blas.resolve().parent}", "-lm", "-o", str(program)]
    if subprocess.run([*command, "-x", "c", "-"], input=MAIN, text=True, check=False).returncode:
        sys.exit("HPL did not compile")


def tune(program: Path, n: int, tunings: Sequence[Tuning], rounds: int) -> str:
    contenders = {str(each): partial(solve, program, n, each, check=False) for each in tunings}
    rates = harness.alternate(contenders, rounds)["GFlop/s"]
    ranked = sorted(rates.items(), key=lambda item: -item[1].median)
    return harness.table([f"n = {n}", "GFlop/s"], ranked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    building = commands.add_parser("build", help="compile HPL with this Python's Open MPI")
    building.add_argument("source", type=Path, help="the unpacked source of HPC Challenge 1.5")
    building.add_argument("blas", type=Path, help="OpenBLAS, as a shared library")
    building.add_argument("program", type=Path, help="the file to write")
    tuning = commands.add_parser("tune", help="rank every combination of the given settings")
    tuning.add_argument("program", type=Path)
    tuning.add_argument("--size", type=int, default=8192)
    tuning.add_argument("--rounds", type=int, default=3)
    tuning.add_argument("--block", type=int, nargs="+", default=[96, 128, 192, 256])
    tuning.add_argument("--depth", type=int, nargs="+", default=[1])
    tuning.add_argument("--rows", type=int, nargs="+", default=[1], choices=[1, 2])
    tuning.add_argument("--leaf", type=int, nargs="+", default=[4], help="NBMIN")
    tuning.add_argument("--transposed", type=int, nargs="+", default=[0], choices=[0, 1])
    given = parser.parse_args()
    if given.command == "build":
        build(given.source, given.blas, given.program)
    else:
        axes = given.block, given.depth, given.rows, given.leaf, map(bool, given.transposed)
        tunings = list(itertools.starmap(Tuning, itertools.product(*axes)))
        print(tune(given.program, given.size, tunings, given.rounds))


if __name__ == "__main__":
    main()
