"""How a program hands in its result. It is not printed, since mpiexec may cut a long line."""

import json
import os
from pathlib import Path


def report(result):
    Path(f"result-{os.getpid()}.json").write_text(json.dumps(result))
