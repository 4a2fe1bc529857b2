"""Functions that an imported spec may need. Each that it does is copied into its file."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from isolayer.spec import Tensor, ops


def indexed(x: Tensor, key: tuple[object, ...], values: Tensor, adds: bool = False) -> Tensor:
    """A copy of `x` with the values written at `key`, or added there."""
    if adds:
        positions = ops.arange(x.size).reshape(x.shape)[key]
        return ops.scatter_add(x.reshape(-1), positions, values).reshape(x.shape)
    x = ops.copy(x)
    x[key] = values
    return x


def strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    positions = ops.asarray(offset)
    for size, stride in zip(sizes, strides, strict=True):
        positions = positions[..., None] + ops.arange(size) * stride
    return ops.take(x.reshape(-1), positions)


def positions_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Where each index points in the flattened `x`. The index may be the smaller on any axis."""
    corner = tuple(slice(None if at == axis else n) for at, n in enumerate(index.shape))
    return ops.take_along_axis(ops.arange(x.size).reshape(x.shape)[corner], index, axis)


def scatter_reduce(
    x: Tensor, axis: int, index: Tensor, values: Tensor, reduce: str, include_self: bool
) -> Tensor:
    ids = positions_along(x, index, axis).reshape(-1)
    values = values[tuple(map(slice, index.shape))].reshape(-1)
    if include_self:
        ids, values = ops.concat([ids, ops.arange(x.size)]), ops.concat([values, x.reshape(-1)])
    sign = -1 if reduce == "amin" else 1
    combine = {"sum": ops.segment_sum, "mean": ops.segment_mean}.get(reduce, ops.segment_max)
    is_hit = ops.scatter_add(ops.zeros(x.size, int), ids, 1) > 0
    reduced = ops.astype(sign * combine(sign * values, ids, x.size), x.dtype)
    return ops.where(is_hit, reduced, x.reshape(-1)).reshape(x.shape)


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = ops.broadcast_arrays(x, mask)
    turns = ops.cumsum(mask.astype(int).reshape(-1)).reshape(x.shape) - 1
    return ops.where(mask, ops.take(source.reshape(-1), turns, fill=0), x)


def extreme(x: Tensor, index: Tensor, axis: int, keepdims: bool) -> tuple[Tensor, Tensor]:
    """The entries at `index`, which keeps its axis. Of tied entries only one gets a gradient."""
    values = ops.take_along_axis(x, index, axis)
    return (values, index) if keepdims else (values.squeeze(axis), index.squeeze(axis))


def ranked(x: Tensor, axis: int, descending: bool, k: int | None = None) -> tuple[Tensor, Tensor]:
    order = ops.argsort(x, axis, descending)
    order = order if k is None else ops.dynamic_slice(order, 0, k, axis)
    return ops.take_along_axis(x, order, axis), order


def nearest(
    x: Tensor, sizes: Sequence[int], factors: Sequence[float] | None = None, shift: float = 0
) -> Tensor:
    """PyTorch's "nearest", which rounds in float32. A shift of 0.5 gives its "nearest-exact"."""
    for axis, size in enumerate(sizes, 1):
        cells, length = ops.arange(size), x.shape[axis]
        ratio = 1 / factors[axis - 1] if factors else length / size
        sources = ops.floor((cells.astype("float32") + shift) * ratio).astype(int)
        x = ops.take(x, ops.minimum(sources, length - 1), axis)
    return x


def interpolated(
    x: Tensor, sizes: Sequence[int], factors: Sequence[float] | None, cubic: bool = False
) -> Tensor:
    """With these factors between cell centres; or with none, so that the corners stay in place."""
    for axis, size in enumerate(sizes, 1):
        cells, last = ops.arange(size, dtype=float), x.shape[axis] - 1
        if factors:
            places = (cells + 0.5) / factors[axis - 1] - 0.5
            # PyTorch's linear kind leaves an axis alone whose size stays.
            places = places if cubic else ops.where(ops.asarray(size) == last + 1, cells, places)
        else:
            places = cells * last / ops.maximum(ops.astype(size - 1, float), 1)
        total = ops.asarray(0)
        for step in (-1, 0, 1, 2) if cubic else (0, 1):
            source = ops.floor(places) + step
            gap = ops.abs(places - source)
            near, far = (1.25 * gap - 2.25) * gap * gap + 1, -0.75 * (gap - 1) * (gap - 2) ** 2
            weight = ops.where(gap <= 1, near, far) if cubic else 1 - gap
            rows = ops.take(x, ops.clip(source.astype(int), 0, last), axis)
            total = total + rows * weight.reshape(size, *[1] * (x.ndim - 1 - axis))
        x = total
    return x


def grouped_for_transpose(weight: Tensor, groups: int) -> Tensor:
    """From PyTorch's [n_in, n_out / groups, *window] to [*window, n_in / groups, n_out]."""
    n_in, n_out, *window = weight.shape
    weight = weight.reshape(groups, n_in // groups, n_out, math.prod(window))
    return weight.transpose(3, 1, 0, 2).reshape(*window, n_in // groups, groups * n_out)


def padded_lookup(table: Tensor, indices: Tensor, padding_idx: int) -> Tensor:
    """The row at `padding_idx` gets no gradient."""
    rows = ops.take(table, indices, axis=0)
    return ops.where((indices == padding_idx)[..., None], ops.stop_gradient(rows), rows)


def windows(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    starts = ops.arange((x.shape[axis] - size) // step + 1) * step
    return ops.moveaxis(ops.take(x, starts[:, None] + ops.arange(size), axis), axis + 1, -1)


def distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    gaps = a[..., :, None, :] - b[..., None, :, :]
    return (gaps != 0).astype(float).sum(-1) if p == 0 else ops.norm(gaps, p, axis=-1)


def euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    """By one product. A distance of 0 has no gradient."""
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * a @ b.mT
    return ops.where(squares <= 0, 0, ops.sqrt(ops.where(squares <= 0, 1, squares)))


def recurrent_step(
    kind: str, weights: Sequence[Any], state: list[Tensor], given: Tensor
) -> tuple[list[Tensor], Tensor]:
    """One time of PyTorch's recurrent layers. `given` is what the input adds to the gates."""
    weight, bias, projection = weights
    own = ops.linear(state[0], weight.T, bias)
    if kind == "lstm":
        write, forget, new, read = ops.split(given + own, 4, -1)
        cell = ops.sigmoid(forget) * state[1] + ops.sigmoid(write) * ops.tanh(new)
        hidden = ops.sigmoid(read) * ops.tanh(cell)
        hidden = hidden if projection is None else hidden @ projection.T
        return [hidden, cell], hidden
    if kind == "gru":
        outer, inner = ops.split(given, 3, -1), ops.split(own, 3, -1)
        reset, keep = ops.sigmoid(outer[0] + inner[0]), ops.sigmoid(outer[1] + inner[1])
        hidden = (1 - keep) * ops.tanh(outer[2] + reset * inner[2]) + keep * state[0]
    else:
        hidden = (ops.relu if kind == "rnn_relu" else ops.tanh)(given + own)
    return [hidden], hidden


def recurrent(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    directions: int,
    time_axis: int,
    dropout: float,
) -> list[Tensor]:
    """Its outputs, and then the last states. Weights stand as in PyTorch, layer after layer."""
    count, finals = states[0].shape[0], []
    each = len(weights) // count
    for first in range(0, count, directions):
        x, outputs = ops.dropout(x, dropout) if first and dropout else x, []
        for at in range(first, first + directions):
            own = weights[at * each : (at + 1) * each]
            biases = own[2:4] if each > 3 else [None, None]
            inner = own[1], biases[1], own[-1] if each % 2 else None
            final, y = ops.scan(
                functools.partial(recurrent_step, kind, inner),
                [state[at] for state in states],
                ops.linear(x, own[0].T, biases[0]),
                axis=time_axis,
                reverse=at > first,
            )
            finals.append(final)
            outputs.append(y)
        x = ops.concat(outputs, -1)
    return [x, *(ops.stack(parts) for parts in zip(*finals, strict=True))]


def antialiased(x: Tensor, sizes: Sequence[int], cubic: bool = False) -> Tensor:
    for axis, size in enumerate(sizes, 1):
        ratio = ops.astype(x.shape[axis], float) / size
        gap = ops.arange(x.shape[axis])[:, None] + 0.5 - (ops.arange(size) + 0.5) * ratio
        gap = ops.abs(gap) / ops.maximum(ratio, 1)
        near, far = (1.5 * gap - 2.5) * gap * gap + 1, -0.5 * (gap - 1) * (gap - 2) ** 2
        weights = ops.where(gap < 1, near, far * (gap < 2)) if cubic else ops.relu(1 - gap)
        x = ops.moveaxis(ops.moveaxis(x, axis, -1) @ (weights / weights.sum(0)), -1, axis)
    return x


def window_cells(
    x: Tensor, counts: Sequence[int], steps: Sequence[Sequence[int]], fill: float
) -> tuple[Tensor, Tensor]:
    """Each window's entries, and their flat positions. `steps` has PyTorch's four for each axis."""
    n = len(counts)
    cells, is_inside = ops.asarray(0), ops.asarray(True)
    for axis, (window, stride, padding, dilation) in enumerate(steps):
        shape, size = [1] * 2 * n, x.shape[axis - n]
        shape[axis], shape[n + axis] = counts[axis], window
        own = ops.arange(counts[axis])[:, None] * stride - padding + ops.arange(window) * dilation
        own = own.reshape(shape)
        cells, is_inside = cells * size + own, is_inside & (own >= 0) & (own < size)
    total = math.prod(x.shape[-n:])
    cells = ops.where(is_inside, cells, total).reshape(*counts, math.prod(x[0] for x in steps))
    return ops.take(x.reshape(*x.shape[:-n], total), cells, -1, fill), cells


def max_pool_with_indices(
    x: Tensor, counts: Sequence[int], steps: Sequence[Sequence[int]]
) -> tuple[Tensor, Tensor]:
    values, cells = window_cells(x, counts, steps, -math.inf)
    first = ops.argmax(values, -1, keepdims=True)
    cells = ops.broadcast_to(cells, values.shape)
    return ops.take_along_axis(values, first)[..., 0], ops.take_along_axis(cells, first)[..., 0]


def embedding_bag(rows: Tensor, is_kept: Tensor, offsets: Tensor, count: int, mode: int) -> Tensor:
    bags = ops.searchsorted(offsets, ops.arange(rows.shape[0]), "right") - 1
    combine = ops.segment_sum, ops.segment_mean, ops.segment_max
    return combine[mode](rows, ops.where(is_kept, bags, count), count)


def pair_distances(x: Tensor, p: float) -> Tensor:
    count = x.shape[0]
    pairs = [first * count + second for first in range(count) for second in range(first + 1, count)]
    return ops.take(distances(x, x, p).reshape(-1), pairs)


def histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    x = ops.stop_gradient(x).reshape(-1)
    places = ops.clip(ops.floor((x - low) * bins / (high - low)).astype(int), 0, bins - 1)
    return ops.segment_sum(((x >= low) & (x <= high)).astype(x.dtype), places, bins)
