import sys

import pytest

from phoenix._cli.launcher.launch_config import Script


def test_a_fetched_program_that_lacks_a_module_says_that_only_one_file_came(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ModuleNotFoundError, match="came from the job"):
        Script("p.py", (), b"import the_module_beside_it", on_disk=False).run_as_main()
