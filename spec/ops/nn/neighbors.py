"""Nearest neighbours: a search with no gradient, and then distances with one."""

import math

from isolayer.spec.ir.shapes import agree, agree_shapes, demand, expose, show
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.control_flow import scan
from isolayer.spec.ops.creation import arange, zeros
from isolayer.spec.ops.elementwise.arithmetic import square
from isolayer.spec.ops.elementwise.logic import isnan, where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import take, take_along_axis
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.record import (
    Operand,
    checked_size,
    errors_of,
    everywhere,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.sorting import argsort, top_k
from isolayer.spec.ops.statistical import sum
from isolayer.spec.tensor import Tensor


@fused(
    trial(lambda a, b: (*nearest(a, 2), *nearest(a, 1, b)), "... n 2", "... m 2"),
    kernel="isolayer.kernels.nearest_indices:kernel",
    patterns=lambda **types: {
        "points": ("sets", "n", "d"),
        "among": ("sets", "m", "d"),
        "count": None,
    },
    **everywhere("iso.nearest(points, among, count)"),
)
def _nearest_indices(points: Tensor, among: Tensor, *, count: Extent) -> Tensor:
    """From [sets, n, d] and [sets, m, d], the [sets, n, count] indices."""

    def add_axis(total: Tensor, columns: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        return total + square(columns[0][:, :, None] - columns[1][:, None]), None

    points, among = widened(points), widened(among)
    start = zeros((*points.shape[:2], among.shape[1]), points.dtype)
    distances, _ = scan(add_axis, start, (points, among), axis=2)
    return top_k(where(isnan(distances), -math.inf, -distances), count)[1]


def _without_self(indices: Tensor) -> Tensor:
    """Drops each point's own index; or the last one, if enough duplicates came before it."""
    is_self = indices == arange(indices.shape[1])[:, None]
    return take_along_axis(indices, argsort(is_self)[..., :-1])


def _distances(points: Tensor, among: Tensor, indices: Tensor) -> Tensor:
    """One neighbour at a time, so that no temporary array has n x k x d entries."""
    sets, size, width = among.shape
    rows = reshape(among, (sets * size, width))

    def step(_: None, chosen: Tensor) -> tuple[None, Tensor]:
        chosen.bound = sets * size
        return None, sum(square(points - take(rows, chosen, 0)), -1)

    return scan(step, None, indices + size * arange(sets)[:, None, None], axis=2)[1]


def nearest(points: Operand, k: Extent, among: Operand | None = None) -> tuple[Tensor, Tensor]:
    """Each point's squared distances to its `k` nearest others, nearest first, and their indices.

    `points` is [..., n, d]. Given `among`, which is [..., m, d], it searches that instead.
    Equally near points come lowest index first, and a NaN distance counts as infinite.

    >>> run(lambda: ops.nearest([[0], [1], [5]], k=1))
    (array([[ 1.], [ 1.], [16.]]), array([[1], [0], [1]]))
    """
    with errors_of("nearest"):
        (points, others), k = promoted(points, among, kind="float"), checked_size("k", k)
        others = points if among is None else others
        shapes = " and ".join(dict.fromkeys(show(x.shape) for x in (points, others)))
        message = f"the points have shape {shapes}. Give [..., n, d], and [..., m, d] to search."
        for each in (points, others):
            demand(each.ndim >= 2, message)
        *lead, n, width = expose(points.type.shape, back=2)
        agree_shapes(tuple(lead), tuple(others.shape[:-2]), message)
        agree(width, others.shape[-1], message)
        size = others.shape[-2]
        count = k + 1 if among is None else k  # a point also finds itself
        wanted = f"k={k}" if isinstance(k, int) else "k"
        demand(k >= 1, f"{wanted} is below 1. Ask for at least one neighbour.")
        demand(
            count <= size,
            f"too few points for {wanted} neighbours. Lower k, or give at least "
            + ("k + 1." if among is None else "k to search."),
        )
        flat = reshape(widened(points), (math.prod(lead), n, width))
        if among is None:
            searched, indices = flat, _without_self(_nearest_indices(flat, flat, count=count))
        else:
            searched = reshape(widened(others), (math.prod(lead), size, width))
            indices = _nearest_indices(flat, searched, count=count)
        distances = narrowed(reshape(_distances(flat, searched, indices), (*lead, n, k)), points)
        indices = reshape(indices, (*lead, n, k))
        indices.bound = size
        return distances, indices
