"""Neighbour search, as a custom op: compilers cannot follow a branch on values."""

from collections.abc import Callable
from typing import Any

import torch

from isolayer.backends.runtime.neighbors import TILE, Search
from isolayer.backends.torch import functions, sorting
from isolayer.backends.torch.arrays import mapped_first
from isolayer.backends.torch.fences import OP_LIBRARY, is_exporting


class _Search(Search):
    shape = staticmethod(lambda x: x.shape)
    least = staticmethod(lambda a, b: min(a, b))
    where = staticmethod(torch.where)
    sum = staticmethod(torch.sum)
    mean = staticmethod(torch.mean)
    min = staticmethod(torch.amin)
    sort = staticmethod(lambda x: x.sort().values)
    top_k = staticmethod(torch.topk)
    top_indices = staticmethod(sorting.top_indices)
    take_along_axis = staticmethod(torch.take_along_dim)

    def products(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        settings = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
        if settings.matmul.fp32_precision in ("none", "ieee"):
            return a @ b.mT
        return (a.double() @ b.double().mT).to(a.dtype)

    def rows(self, among: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return among[torch.arange(len(among), device=among.device)[:, None, None], indices]

    def if_all(self, flags: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        # A CUDA graph cannot branch on a value, and the second way is right for any.
        is_capturing = flags.is_cuda and torch.cuda.is_current_stream_capturing()
        return then() if not is_capturing and flags.all() else otherwise()

    def by_tiles(self, function: Callable[[Any], Any], points: Any, cost: int, count: int) -> Any:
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
def _indices_like(points: torch.Tensor, among: Any, count: int) -> torch.Tensor:
    return points.new_empty((*points.shape[:2], count), dtype=torch.int64)


@_nearest.register_vmap
def _as_more_sets(info: Any, axes: Any, points: Any, among: Any, count: int) -> Any:
    points, among = mapped_first((points, among), axes, info.batch_size)
    found = _nearest(points.flatten(0, 1), among.flatten(0, 1), count)
    return found.unflatten(0, points.shape[:2]), 0


def nearest(points: torch.Tensor, among: torch.Tensor, count: int) -> torch.Tensor:
    points, among = functions.wide(points.detach()), functions.wide(among.detach())
    if is_exporting():  # whatever runs the program would not have the op
        return _Search().at_once(points, among, count)
    return _nearest(points, among, count)
