"""The cross entropy in Triton.

Forward, a program keeps a running softmax of some rows over a span of classes, and a second launch
joins the spans. Backward, the classes go by in chunks: one launch stores the gradient of a chunk's
logits, and the next multiplies that into both gradients, each tile of which has one owner.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import product, read, write
from isolayer.kernels.machinery.tilings import TILINGS

_ENOUGH_PROGRAMS, _MOST_SPANS = 1024, 256
_MOST_CHUNKS, _FEWEST_IN_A_CHUNK = 16, 256
_JOINED = 1024  # partial sums in a program


@triton.jit
def _tile(program, rows, BLOCK: tl.constexpr):
    """Its rows, and its place across. Neighbours share columns, which then stay in the cache."""
    down = tl.cdiv(rows, BLOCK)
    return program % down * BLOCK + tl.arange(0, BLOCK), program // down


@triton.jit
def _shift(largest):
    return tl.where(largest == -float("inf"), 0, largest)


@triton.jit
def softmax_spans(
    x, weight, labels, partial, picked, rows, span, spans,
    WIDTH: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, part = _tile(tl.program_id(0).to(tl.int64), rows, BLOCK)
    exists = row < rows
    label = tl.load(labels + row, mask=exists, other=-1)
    largest, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    own = tl.zeros((BLOCK,), tl.float32)
    first, end = part * span, tl.minimum((part + 1) * span, CLASSES)
    for left in range(first, end, BLOCK):
        column = left + tl.arange(0, BLOCK).to(tl.int64)[None, :]
        starts, is_class = x + row[:, None] * WIDTH, column < CLASSES
        logits = product(
            starts, weight + column, exists[:, None], is_class, WIDTH, 1, CLASSES, STEP
        )
        logits = tl.where(is_class, logits, -float("inf"))
        place = tl.where((label >= left) & (label < end), label - left, -1).to(tl.int32)
        own += tl.sum(tl.where(place[:, None] == tl.arange(0, BLOCK)[None, :], logits, 0), 1)
        top = tl.maximum(largest, tl.max(logits, 1))
        shift = _shift(top)
        total = total * tl.exp(largest - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
        largest = top
    tl.store(partial + (row * spans + part) * 2, largest, mask=exists)
    tl.store(partial + (row * spans + part) * 2 + 1, total, mask=exists)
    tl.store(picked + row, own, mask=exists & (label >= first) & (label < end))


@triton.jit
def join_spans(
    labels, partial, picked, losses, normalizers, rows, spans,
    CLASSES: tl.constexpr, ROWS: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, SPANS)
    exists, at = row < rows, partial + (row[:, None] * spans + part[None, :]) * 2
    inside = exists[:, None] & (part[None, :] < spans)
    tops = tl.load(at, mask=inside, other=-float("inf"))
    largest = tl.max(tops, 1)
    rest = tl.log(tl.sum(read(at + 1, inside) * tl.exp(tops - _shift(largest)[:, None]), 1))
    label = tl.load(labels + row, mask=exists, other=-1)
    is_class = (label >= 0) & (label < CLASSES)
    loss = rest - (read(picked + row, is_class) - largest)
    write(losses + row, tl.where(is_class, loss, float("nan")), exists)
    tl.store(normalizers + row * 2, largest, mask=exists)
    tl.store(normalizers + row * 2 + 1, rest, mask=exists)


@triton.jit
def chunk_of_logits(
    x, weight, labels, normalizers, upstream, of_logits, done, current, rows,
    WIDTH: tl.constexpr, CLASSES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    program, chunk = tl.program_id(0).to(tl.int64), tl.load(done)
    tl.store(current, chunk, mask=program == 0)
    row, across = _tile(program, rows, BLOCK)
    row, place = row[:, None], across * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists, column = row < rows, chunk.to(tl.int64) * CHUNK + place
    logits = product(
        x + row * WIDTH, weight + column, exists, column < CLASSES, WIDTH, 1, CLASSES, STEP
    )
    label = tl.load(labels + row, mask=exists, other=-1)
    below = logits - read(normalizers + row * 2, exists)
    # This launch may round the largest logit upwards from the forward pass's.
    shares = tl.exp(tl.where(below > 0, 0, below) - read(normalizers + row * 2 + 1, exists))
    slopes = tl.where(label == column, shares - 1, shares) * read(upstream + row, exists)
    slopes = tl.where((label >= 0) & (label < CLASSES), slopes, 0)
    write(of_logits + row * CHUNK + place, slopes, exists)


@triton.jit
def chunk_of_gradients(
    x, weight, of_logits, of_x, of_weight, done, current, rows,
    WIDTH: tl.constexpr, CLASSES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr, AXES: tl.constexpr,
):  # fmt: skip
    program, chunk = tl.program_id(0).to(tl.int64), tl.load(current)
    tl.store(done, chunk + 1, mask=program == 0)
    axis, tile = _tile(program, WIDTH, AXES)
    first = chunk.to(tl.int64) * CHUNK
    if tile < CHUNK // BLOCK:
        place = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
        has_axis, is_class = axis[:, None] < WIDTH, first + place < CLASSES
        total = product(
            x + axis[:, None], of_logits + place, has_axis, is_class, rows, WIDTH, CHUNK, STEP
        )
        write(of_weight + axis[:, None] * CLASSES + first + place, total, has_axis & is_class)
    else:
        row = (tile - CHUNK // BLOCK) * BLOCK + tl.arange(0, BLOCK)[:, None]
        exists, is_axis = row < rows, axis[None, :] < WIDTH
        left, right = of_logits + row * CHUNK, weight + axis[None, :] * CLASSES + first
        count = tl.minimum(CLASSES - first, CHUNK)
        term = product(left, right, exists, is_axis, count, 1, 1, STEP)
        at = of_x + row * WIDTH + axis[None, :]
        write(at, read(at, exists & is_axis) + term, exists & is_axis)


def _tiled(name: str, weight: Layout, labels: Layout) -> tuple[dict[str, int], dict[str, Any]]:
    """A tiling's block is the side of a tile in float32. Tensor cores take twice that."""
    (block, warps), (width, classes) = TILINGS[name], weight.shape
    scale = 1 if weight.dtype == "float32" else 2
    sizes = {"rows": labels.size, "WIDTH": width, "CLASSES": classes}
    options = {"num_warps": warps, "num_stages": 2, "maxnreg": 255}
    return sizes | {"BLOCK": block * scale, "STEP": 16 * scale}, options


def launch(
    x: Layout, weight: Layout, labels: Layout, losses: Layout, normalizers: Layout
) -> list[Launch]:
    constants, options = _tiled("linear_cross_entropy", weight, labels)
    rows, classes, block = labels.size, weight.shape[1], constants["BLOCK"]
    down = triton.cdiv(rows, block)
    wanted = min(triton.cdiv(_ENOUGH_PROGRAMS, down), _MOST_SPANS)
    span = triton.cdiv(classes, wanted * block) * block
    spans = triton.cdiv(classes, span)
    partial, picked = Layout((rows, spans, 2), "float32"), Layout((rows,), "float32")
    constants |= {"span": span, "spans": spans}
    arrays = [x, weight, labels, partial, picked]
    first = Launch(softmax_spans, down * spans, constants, arrays=arrays, **options)

    joined = {"rows": rows, "spans": spans, "CLASSES": classes, "SPANS": power_of_two(spans)}
    joined["ROWS"] = _JOINED // joined["SPANS"]
    grid, arrays = triton.cdiv(rows, joined["ROWS"]), [labels, partial, picked, losses, normalizers]
    return [first, Launch(join_spans, grid, joined, arrays=arrays, **options)]


def launch_backward(x: Layout, weight: Layout, labels: Layout, *others: Layout) -> list[Launch]:
    normalizers, upstream, of_x, of_weight = others
    constants, options = _tiled("linear_cross_entropy backward", weight, labels)
    rows, (width, classes), block = labels.size, weight.shape, constants["BLOCK"]
    least = max(triton.cdiv(classes, _MOST_CHUNKS), min(classes, _FEWEST_IN_A_CHUNK))
    across, down = triton.cdiv(least, block), triton.cdiv(rows, block)
    constants["CHUNK"] = chunk = across * block
    of_logits = Layout((rows, chunk), x.dtype)
    # The card counts the chunks, since XLA's launches would be compiled anew for each number.
    done, current = Layout((1,), "int32"), Layout((1,), "int32")
    reading = [x, weight, labels, normalizers, upstream, of_logits, done, current]
    adding = [x, weight, of_logits, of_x, of_weight, done, current]
    axes = TILINGS["linear_cross_entropy backward"].block  # a wider tile outgrows shared memory
    tiles = (across + down) * triton.cdiv(width, axes)
    first = Launch(chunk_of_logits, down * across, constants, arrays=reading, **options)
    second = Launch(chunk_of_gradients, tiles, constants | {"AXES": axes}, arrays=adding, **options)
    opening = [replace(first, zeroed=[done]), replace(second, zeroed=[of_x])]
    return opening + [first, second] * (triton.cdiv(classes, chunk) - 1)
