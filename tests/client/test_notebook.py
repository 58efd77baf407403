"""Notebooks, in a real Jupyter kernel."""

import os
import signal
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.jobs import EXAMPLES, is_running, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def client_for(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    resources = {"metadata": {"path": str(tmp_path)}}
    return lambda notebook, **options: NotebookClient(notebook, resources=resources, **options)


def printed(cell, name="stdout"):
    return "".join(each.text for each in cell.outputs if each.get("name") == name)


def test_the_example_samples_survives_a_kill_and_solves(client_for):
    notebook = client_for(nbformat.read(EXAMPLES / "cluster.ipynb", 4)).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert "Cluster of 2 peers" in cells[0].outputs[-1].data["text/html"]
    assert [printed(cell) for cell in cells[1:]] == [
        "slope 2.0, intercept 1.0\n",
        "the same chain: True\n",
        "3 peers\n",
        "factoring\n"
        "<Factors of <Matrix 2000 x 2000 of float64, block 250, cyclic>, on a cluster>\n",
        "solved: True\n",
        "",
    ]


def test_output_bars_and_errors_reach_their_own_cells_and_peers_die_with_the_kernel(client_for):
    sources = [
        "import os, phoenix, tqdm\ncluster = phoenix.Cluster(2)\ncluster.scale(3)",
        "cluster.submit(lambda: [print('task') for _ in tqdm.trange(1)]).result();",
        "async def main():\n  await phoenix.once(phoenix.log, 'logged')\n"
        "  await phoenix.once(phoenix.progress, 1, 2)\ncluster.run(main)",
        "def divide(n):\n  return 1 / n\nlist(cluster.map(divide, [1, 0]))",
        "print(os.getpid(), *(peer.pid for peer in cluster.peers))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = client_for(notebook, allow_errors=True, kernel_name="python3")
    with client.setup_kernel():
        _, task, run, error, last = (
            client.execute_cell(c, n) for n, c in enumerate(notebook.cells)
        )
        kernel, *peers = map(int, printed(last).split())
        os.kill(kernel, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, peers)), "the peers to die")
    assert printed(task) == "task\n" and "100%" in printed(task, "stderr")
    assert printed(run, "stderr") == f"logged\n\r[{'#' * 15}{'.' * 15}]  50%\n"
    shown = "\n".join(error.outputs[-1].traceback)
    assert shown.index("return 1 / n") < shown.index("mapping.py") and len(peers) == 3
