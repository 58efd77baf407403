"""An epidemic in several towns. It reads its parameters from stdin, clears its output folder,
logs to a file, keeps one CSV open, and appends to another by reopening it.
"""

import argparse
import csv
import logging
import os
import shutil
import time

import numpy as np
from mpi4py import MPI

log = logging.getLogger("epidemic")
comm = MPI.COMM_WORLD


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output", default="results")
    parser.add_argument("--pause", type=float, default=0.0)
    options = parser.parse_args()

    parameters = None
    if comm.rank == 0:
        parameters = int(input()), float(input())
        if os.path.exists(options.output):
            shutil.rmtree(options.output)
        os.mkdir(options.output)
    days, contagion = comm.bcast(parameters)

    logging.basicConfig(
        filename=os.path.join(options.output, f"town{comm.rank}.log"),
        filemode="w",
        level=logging.INFO,
        format="%(levelname)s %(name)s %(message)s",
    )
    log.info("%d days at a contagion of %g", days, contagion)
    sheet = open(f"{options.output}/town{comm.rank}.csv", "w", newline="")  # noqa: SIM115
    rows = csv.DictWriter(sheet, ["day", "well", "ill"])
    rows.writeheader()

    rng = np.random.default_rng(comm.rank)
    town = {"well": 100_000, "ill": 50}
    for day in range(days):
        everywhere = comm.allreduce(town["ill"])
        caught = int(rng.binomial(town["well"], contagion * everywhere / (100_050 * comm.size)))
        town["well"] -= caught
        town["ill"] += caught - int(rng.binomial(town["ill"], 0.1))
        rows.writerow({"day": day, **town})
        log.info("day %d: %d new cases", day, caught)
        if comm.rank == 0:
            with open("all_runs.csv", "a") as f:
                f.write(f"{contagion},{day},{everywhere}\n")
            if day % 50 == 0:
                print(f"step {day} ill {everywhere}")
        time.sleep(options.pause)

    sheet.close()
    log.info("done")


if __name__ == "__main__":
    main()
