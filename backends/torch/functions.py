"""Array ops that take more than one call in PyTorch: arithmetic, indexing, sorting and search.

They sort as every backend does: NaN is last, and ties are stable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from isolayer.backends.runtime.neighbors import TILE, Search
from isolayer.backends.torch.arrays import mapped_first
from isolayer.backends.torch.transforms import (
    OP_LIBRARY,
    embedding,
    fenced,
    gathered_from,
    is_compiling_to_run,
    is_exporting,
)


def wide(x: torch.Tensor) -> torch.Tensor:
    """With at least float32's precision."""
    return x.float() if x.itemsize == 2 else x


def widened(function: Callable[..., torch.Tensor], x: torch.Tensor, **options: Any) -> torch.Tensor:
    """Computes with 16-bit floats in float32."""
    return function(wide(x), **options).to(x.dtype)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, x, weight) if x.ndim == 2 else functional.linear(x, weight.T, bias)


def floor_divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Agrees with `%`, where Inductor floors a quotient that has been rounded: 1 // 0.1 is 9."""
    quotient = torch.div(a, b, rounding_mode="floor")
    excess = (quotient - ((a - a % b) / b).round()).detach()
    # At an infinity it has no remainder to go by.
    excess = torch.where(b.isinf() & (a * b < 0), quotient.detach() + 1, excess).nan_to_num(0, 0, 0)
    return quotient - excess.masked_fill(a.isinf() & (b != 0), torch.nan)


def _near_zero(
    y: torch.Tensor, x: torch.Tensor, is_near: torch.Tensor, factor: float
) -> torch.Tensor:
    """Mends `y`, which is `factor * expm1(x)`: on a CPU, Inductor takes `exp(x) - 1` for that."""
    precise = factor * torch.tanh(x / 2) * (torch.exp(x) + 1)
    return y + torch.where(is_near, precise - y, 0).detach()


def expm1(x: torch.Tensor) -> torch.Tensor:
    y = torch.expm1(x)
    return _near_zero(y, x, x.abs() < 0.5, 1) if is_compiling_to_run() and x.is_cpu else y


def elu(x: torch.Tensor, alpha: float) -> torch.Tensor:
    y = functional.elu(x, alpha)
    is_mended = is_compiling_to_run() and x.is_cpu
    return _near_zero(y, x, (x < 0) & (x > -0.5), alpha) if is_mended else y


def add_at(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if x.shape[0] == 1:  # Inductor cannot compile a scatter into one row
        return x + values.sum(0)
    if is_exporting():  # `index_add` becomes a ScatterND, whose threads race in ONNX Runtime
        return x.scatter_add(0, indices[(..., *[None] * (x.ndim - 1))].expand_as(values), values)
    return fenced(x.index_add(0, indices, values))


def maximum_at(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return fenced(x.scatter_reduce(0, indices, values, "amax"))


def take_along_axis(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    return gathered_from(x).gather(axis, indices)


def take(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    axis %= x.ndim
    if axis == 0 and x.ndim == 2:
        return embedding(x, indices)
    rows = gathered_from(x).index_select(axis, indices.flatten())
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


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


class _Search(Search):
    shape = staticmethod(lambda x: x.shape)
    least = staticmethod(lambda a, b: min(a, b))
    where = staticmethod(torch.where)
    sum = staticmethod(torch.sum)
    mean = staticmethod(torch.mean)
    min = staticmethod(torch.amin)
    sort = staticmethod(lambda x: x.sort().values)
    top_k = staticmethod(torch.topk)
    top_indices = staticmethod(top_indices)
    take_along_axis = staticmethod(torch.take_along_dim)

    def products(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        settings = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
        if settings.matmul.fp32_precision in ("none", "ieee"):
            return a @ b.mT
        return (a.double() @ b.double().mT).to(a.dtype)

    def rows(self, among: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return among[torch.arange(len(among), device=among.device)[:, None, None], indices]

    def if_all(
        self,
        flags: torch.Tensor,
        then: Callable[[], torch.Tensor],
        otherwise: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        # A CUDA graph cannot branch on a value, and the second way is right for any.
        is_capturing = flags.is_cuda and torch.cuda.is_current_stream_capturing()
        return then() if not is_capturing and flags.all() else otherwise()

    def by_tiles(
        self,
        function: Callable[[torch.Tensor], torch.Tensor],
        points: torch.Tensor,
        cost: int,
        count: int,
    ) -> torch.Tensor:
        # Written in place: small results between large temporaries would fragment the heap.
        found, step = _indices_like(points, None, count), max(1, TILE // cost)
        for tile, part in zip(points.split(step, 1), found.split(step, 1), strict=True):
            part.copy_(function(tile))
        return found


@torch.library.custom_op(f"{OP_LIBRARY}::nearest", mutates_args=())
def _nearest(points: torch.Tensor, among: torch.Tensor, count: int) -> torch.Tensor:
    with torch.autocast(points.device.type, enabled=False):
        return _Search()(points, among, count).contiguous()


@_nearest.register_fake
def _indices_like(points: torch.Tensor, among: object, count: int) -> torch.Tensor:
    return points.new_empty((*points.shape[:2], count), dtype=torch.int64)


@_nearest.register_vmap
def _as_more_sets(
    info: Any, axes: Sequence[int | None], points: torch.Tensor, among: torch.Tensor, count: int
) -> Any:
    points, among = mapped_first((points, among), axes, info.batch_size)
    found = _nearest(points.flatten(0, 1), among.flatten(0, 1), count)
    return found.unflatten(0, points.shape[:2]), 0


def nearest(points: torch.Tensor, among: torch.Tensor, count: int) -> torch.Tensor:
    points, among = wide(points.detach()), wide(among.detach())
    if is_exporting():  # whatever runs the program would not have the op
        return _Search().at_once(points, among, count)
    return _nearest(points, among, count)
