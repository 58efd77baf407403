"""The optional C extension, which does the mechanical work of moving messages.

Everything that it does can also be done in Python, more slowly and over TCP. docs/design/native.md
describes it, and `_datapath.pyi` lists what it offers.
"""

import os
from importlib.util import find_spec
from typing import Final

# The user has asked not to use the extension.
IS_TURNED_OFF: Final = os.environ.get("PHOENIX_PURE_PYTHON", "") not in ("", "0")
# This process may import `_datapath`. It does not exist if the install found no compiler.
IS_COMPILED: Final = not IS_TURNED_OFF and find_spec(f"{__name__}._datapath") is not None
