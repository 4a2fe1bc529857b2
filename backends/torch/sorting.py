"""Top-k and search in the order that every backend uses, where NaN is last and ties are stable."""

import torch


def _ranks(x: torch.Tensor) -> torch.Tensor:
    """Ints that are ordered as the floats are. They are 32 bits wide, except for float64."""
    if not x.is_floating_point():
        return x
    floats, ints = (torch.float64, torch.int64) if x.itemsize == 8 else (torch.float32, torch.int32)
    magnitude = x.detach().to(floats).abs().view(ints)
    return torch.where(x.isnan(), torch.iinfo(ints).max, torch.where(x < 0, -magnitude, magnitude))


def argsort(x: torch.Tensor, axis: int, descending: bool = False) -> torch.Tensor:
    # A GPU sorts a long row by its bits, which puts -NaN first.
    keys = x if x.device.type == "cpu" else _ranks(x)
    return keys.argsort(dim=axis, descending=descending, stable=True)


def top_indices(x: torch.Tensor, k: int) -> torch.Tensor:
    if x.itemsize == 8:
        return argsort(x, -1, descending=True)[..., :k]
    # topk breaks ties as it likes, so the index goes into the low bits and leaves none.
    keys = _ranks(x).long() * 2**32 - torch.arange(x.shape[-1], device=x.device)
    return keys.topk(k).indices


def searchsorted(sequence: torch.Tensor, values: torch.Tensor, side: str) -> torch.Tensor:
    dtype = torch.promote_types(sequence.dtype, values.dtype)  # autocast may have mixed them
    sequence, values = (_ranks(x.to(dtype)).contiguous() for x in (sequence, values))
    return torch.searchsorted(sequence, values, side=side)
