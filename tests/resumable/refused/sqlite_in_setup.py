"""Set-up writes to a database through SQLite."""

import os
import sqlite3
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))

if comm.rank == 0:
    database = sqlite3.connect("runs.db")
    database.execute("CREATE TABLE IF NOT EXISTS runs (name PRIMARY KEY, total)")
    database.execute("INSERT OR REPLACE INTO runs VALUES ('today', NULL)")
    database.commit()
    database.close()
    del database

total = 0
for step in range(200):
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)

if comm.rank == 0:
    database = sqlite3.connect("runs.db")
    database.execute("UPDATE runs SET total = ? WHERE name = 'today'", [total])
    database.commit()
    with open("runs.sql", "w") as dump:
        dump.write("\n".join(database.iterdump()))
    database.close()
with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
