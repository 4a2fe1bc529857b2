"""How much `from_torch` covers, and how fast the result is."""

import sys
from pathlib import Path

# The root's `kernels` would hide the package that transformers imports.
_ROOT = Path(__file__).parents[2]
sys.path[:] = [x for x in sys.path if Path(x).resolve() != _ROOT]
