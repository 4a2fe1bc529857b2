"""PyTorch modules for the importer's tests."""

import torch
from torch import nn

from isolayer.importers import Importer


def imported(module, *args, **kwargs):
    return Importer().run(module, args, kwargs)


def module_of(forward, buffers=(), **members):
    """One whose `forward` is this function of `self` and the arguments."""
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    for name, tensor in dict(buffers).items():
        module.register_buffer(name, tensor)
    return module


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))
