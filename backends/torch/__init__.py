"""PyTorch: a model is a `torch.nn.Module`."""

from isolayer.backends.registry import Backend

BACKEND = Backend("torch", order=0, is_generated=True)
