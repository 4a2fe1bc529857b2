"""Turns a spec into a native model of PyTorch, JAX or TensorFlow, or into the NumPy reference."""

from isolayer.backends.lowering import lower, native
from isolayer.backends.models import move, state

__all__ = ["lower", "move", "native", "state"]
