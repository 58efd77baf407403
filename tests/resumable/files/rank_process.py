"""A process with RankFiles installed, which runs the code that a test sends it."""

import os
import pickle
import sys
import traceback

from phoenix._resumable.files.rank_files import RankFiles

if __name__ == "__main__":
    requests, replies = os.fdopen(int(sys.argv[1]), "rb"), os.fdopen(int(sys.argv[2]), "wb")

    def reply(*message):
        replies.write(pickle.dumps(message))
        replies.flush()

    files = RankFiles(
        remember=lambda key, value: reply("note", (key, value)),
        say=lambda text: reply("said", text),
        is_own_code=lambda name: name == "solver.py",
        **pickle.load(requests),
    )
    files.install()
    names = {"files": files}
    exec("import io, os, shutil, subprocess, sys, tempfile; from pathlib import Path", names)
    while requests.peek(1):
        source, filename, kind, values = pickle.load(requests)
        names.update(values)
        try:
            reply("result", eval(compile(source, filename, kind), names))
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply("error", error)
