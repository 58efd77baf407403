"""For `make lint`: fails if modules of the package import each other in a cycle.

Imports inside functions and under TYPE_CHECKING count too.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("phoenix", cache_dir=None)
# The top-level package only loads public names on first use, from all over.
modules = graph.modules - {"phoenix"}
try:
    TopologicalSorter({m: graph.find_modules_directly_imported_by(m) for m in modules}).prepare()
except CycleError as error:
    sys.exit(f"import cycle: {' imports '.join(reversed(error.args[1]))}")
print(f"no import cycle among {len(modules)} modules")
