"""`python -m mpicoll`."""

import sys

from mpicoll._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
