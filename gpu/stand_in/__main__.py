"""Run a command on the stand-in: python -m gpu.stand_in FOLDER COMMAND [ARGUMENT ...]"""

import os
import sys
from pathlib import Path

from gpu.stand_in import environment

if len(sys.argv) < 3:
    sys.exit(__doc__)
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | environment(Path(sys.argv[1]).resolve()))
