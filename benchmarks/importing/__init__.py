"""How much `from_torch` covers, and how fast the result is."""

import sys
from pathlib import Path
from types import ModuleType

# The root's `kernels` would hide the package that transformers imports.
_ROOT = Path(__file__).parents[2]
sys.path[:] = [x for x in sys.path if Path(x).resolve() != _ROOT]
# timm needs none of torchvision's compiled operators, which do not load beside PyTorch's CPU build.
sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
