import pytest

from phoenix import _native


class SkippedModule(pytest.Module):
    def collect(self):
        why = "PHOENIX_PURE_PYTHON is set" if _native.IS_TURNED_OFF else "it was not built"
        pytest.skip(f"the C extension is not in use: {why}")


def pytest_pycollect_makemodule(module_path, parent):
    """Skip each file without importing it, since it would import the extension."""
    return None if _native.IS_COMPILED else SkippedModule.from_parent(parent, path=module_path)
