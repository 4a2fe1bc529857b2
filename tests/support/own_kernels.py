"""Kernels as users write them, which between them use all that `ops.kernel` offers."""

import numba
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from isolayer import ops
from isolayer.conformance.cases.trials import as_layer
from isolayer.kernels import Launch, Layout

BLOCK = 16


@ops.kernel(batched=["x", "gate"])
def swiglu(x, gate):
    return x * ops.silu(gate)


@triton.jit
def sigmoid(x):
    return (1 + libdevice.tanh(x / 2)) / 2


@triton.jit
def swiglu_forward(x, gate, out, N, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(gate + at, mask=at < N).to(tl.float32)
    tl.store(out + at, tl.load(x + at, mask=at < N) * own * sigmoid(own), mask=at < N)


@triton.jit
def swiglu_backward(x, gate, upstream, dx, dgate, N, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own, given = tl.load(gate + at, mask=at < N).to(tl.float32), tl.load(upstream + at, mask=at < N)
    share = sigmoid(own)
    tl.store(dx + at, given * own * share, mask=at < N)
    slope = share * (1 + own * (1 - share))
    tl.store(dgate + at, given * tl.load(x + at, mask=at < N) * slope, mask=at < N)


@swiglu.triton
def launch(x, gate, out):
    return Launch(swiglu_forward, (triton.cdiv(x.size, BLOCK),), {"N": x.size, "BLOCK": BLOCK})


@swiglu.triton_backward
def launch_backward(x, gate, upstream, dx, dgate):
    return Launch(swiglu_backward, (triton.cdiv(x.size, BLOCK),), {"N": x.size, "BLOCK": BLOCK})


@numba.njit
def _swiglu(x, gate, out):
    for i in range(len(x)):
        out[i] = x[i] * gate[i] / (1 + np.exp(-gate[i]))


@swiglu.cpu
def on_cpu(x, gate, out):
    _swiglu(x.reshape(-1), gate.reshape(-1), out.reshape(-1))


@swiglu.cpu_backward
def on_cpu_backward(x, gate, upstream, dx, dgate):
    share = 1 / (1 + np.exp(-gate))
    dx[...], dgate[...] = upstream * gate * share, upstream * x * share * (1 + gate * (1 - share))


@ops.kernel(saves_results=True)
def summary(keep, x, bias, counts, *, shift, scale=2.0):
    """Arrays of each kind in any order, one that may be absent, and a run-time size."""
    kept = ops.where(keep, x if bias is None else x + bias, 0)
    return ops.sum(keep, -1) + counts + shift, ops.exp(scale * ops.mean(kept, -1)), kept > 0


@summary.residuals
def width(keep, x, bias, counts):
    return [Layout((1,), "float32")]


@triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["width"])})
@triton.jit
def summarise(
    total, is_positive, sums, keep, x, bias, counts, stride, width, shift, BLOCK: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * stride + column, column < width
    flags = tl.load(keep + at, mask=inside, other=0)
    values = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, mask=inside, other=0)
    kept = tl.where(flags, values, 0)
    tl.store(total + row, tl.sum(flags.to(tl.int32)) + tl.load(counts + row) + shift)
    tl.store(is_positive + at, kept > 0, mask=inside)
    tl.store(sums + row, tl.sum(kept))


@triton.jit
def exponentiate(sums, level, saved, width, scale):
    row = tl.program_id(0).to(tl.int64)
    tl.store(level + row, tl.exp(scale * tl.load(sums + row) / width))
    tl.store(saved, tl.cast(width, tl.float32) * scale.to(tl.float32) / scale)


@triton.jit
def spread(keep, level, saved, upstream, dx, dbias, width, scale, BLOCK: tl.constexpr = 16):
    row = tl.program_id(0).to(tl.int64)
    share = tl.load(upstream + row).to(tl.float32) * tl.load(level + row) * scale / tl.load(saved)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        own = tl.where(tl.load(keep + row * width + column, mask=column < width), share, 0)
        tl.store(dx + row * width + column, own, mask=column < width)
        if dbias is not None:
            tl.atomic_add(dbias + column, own, mask=column < width)


@summary.triton
def two_launches(keep, x, bias, counts, total, level, is_positive, saved, *, shift, scale):
    sums, width = Layout(level.shape, "float32"), {"width": x.shape[-1]}
    arrays = [total, is_positive, sums, keep, x, bias, counts]
    first = Launch(
        summarise, level.size, {**width, "stride": x.stride(-2), "shift": shift}, arrays=arrays
    )
    second = Launch(
        exponentiate, level.size, {**width, "scale": scale}, arrays=[sums, level, saved]
    )
    return [first, second]


@summary.triton_backward
def with_atomics(keep, x, bias, counts, total, level, flags, saved, upstream, dx, dbias, *, scale):
    arrays = [keep, level, saved, upstream, dx, dbias]
    constants = {"width": x.shape[-1], "scale": scale}
    return Launch(spread, level.size, constants, arrays=arrays, zeroed=[dbias])


@summary.cpu
def in_numpy(keep, x, bias, counts, total, level, is_positive, saved, *, shift, scale):
    kept = np.where(keep, x if bias is None else x + bias, 0)
    total[...], is_positive[...] = keep.sum(-1) + counts + shift, kept > 0
    level[...], saved[...] = np.exp(scale * kept.mean(-1)), x.shape[-1]


@ops.kernel
def matmul(a, b):
    return a @ b


@triton.autotune(
    [triton.Config({"TILE": 16}, num_warps=2), triton.Config({"TILE": 32}, num_warps=4)], key=["K"]
)
@triton.heuristics({"IS_EVEN": lambda given: given["K"] % given["TILE"] == 0})
@triton.jit
def tiled(a, b, c, M, N, K, TILE: tl.constexpr, IS_EVEN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        inner = start + tl.arange(0, TILE)
        inside = (inner < K) | IS_EVEN
        left = tl.load(a + row * K + inner[None, :], mask=(row < M) & inside[None, :], other=0)
        right = tl.load(b + inner[:, None] * N + column, inside[:, None] & (column < N), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + row * N + column, total, mask=(row < M) & (column < N))


@matmul.triton
def tuned_launch(a, b, c):
    (rows, inner), columns = a.shape, b.shape[1]

    def grid(given):
        return triton.cdiv(rows, given["TILE"]), triton.cdiv(columns, given["TILE"])

    return Launch(tiled, grid, {"M": rows, "N": columns, "K": inner})


def _summarised(x, has_bias=True):
    bias, counts = x[0] if has_bias else None, ops.argmax(x, -1)
    total, level, is_positive = summary(x > -0.5, x, bias, counts, shift=x.shape[0])
    return (total * level)[:, None] + is_positive


def _in_a_scan(x):
    return ops.scan(lambda last, row: (swiglu(row, last),) * 2, x[0], x)[1]


# Each takes a matrix. With the passes that a call and its gradient run: interpreted, and on a CPU.
USES = {
    "elementwise": (lambda x: swiglu(x, ops.flip(x, 0)), 2, 2),
    "one tensor twice": (lambda x: swiglu(x, x), 2, 2),
    "several of each": (_summarised, 2, 1),
    "an absent array": (lambda x: _summarised(x, has_bias=False), 2, 1),
    "autotuned": (lambda x: matmul(x, x.T), 1, 0),
    "in a scan": (_in_a_scan, 10, 10),
}
X = np.random.default_rng(0).normal(size=(5, 19)).astype(np.float32)


def spec_of(name):
    return as_layer(USES[name][0], "batch 19")
