"""Makes `python -m phoenix` run the `phoenix` command, for when that is not on the PATH."""

import sys

from phoenix._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
