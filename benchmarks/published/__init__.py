"""SmolLM2-135M from `examples/llama.py`, beside transformers and PEFT. It downloads the model."""

import sys
from pathlib import Path

# In place of the root, whose `kernels` would hide the package that transformers imports.
_ROOT = Path(__file__).parents[2]
sys.path[:] = [str(_ROOT / "examples"), *(x for x in sys.path if Path(x).resolve() != _ROOT)]
