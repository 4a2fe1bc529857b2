"""What generated PyTorch code imports as `iso`."""

from isolayer.backends.arguments import require
from isolayer.backends.array_files import ArrayFile
from isolayer.backends.building import GIVEN
from isolayer.backends.torch.arguments import accept, accept_size, model_device, model_dtype
from isolayer.backends.torch.arrays import to_numpy
from isolayer.backends.torch.bridge import with_kernels
from isolayer.backends.torch.module import Module, Setup, move

__all__ = [
    "GIVEN",
    "ArrayFile",
    "Module",
    "Setup",
    "accept",
    "accept_size",
    "model_device",
    "model_dtype",
    "move",
    "require",
    "to_numpy",
    "with_kernels",
]
