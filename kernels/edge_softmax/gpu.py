"""Graph attention's weights in Triton. The scores, or their gradients, are held as scratch."""

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.gather_sum.gpu import read_rows, sum_launches
from isolayer.kernels.machinery.groups.gpu import group_of
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS
from isolayer.kernels.segment_softmax.gpu import softmax_launches


@triton.jit
def score_edges(
    a, sources, b, targets, upstream, out, a_rows, b_rows, entries,
    HEADS: tl.constexpr, FILL: tl.constexpr, SLOPE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Backward, it takes `upstream` through the activation."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    edge, head, exists = at // HEADS, at % HEADS, at < entries
    source = group_of(sources, edge, exists, a_rows)
    target = group_of(targets, edge, exists, b_rows)
    score = read_rows(a, source, head, exists, a_rows, HEADS, FILL)
    score += read_rows(b, target, head, exists, b_rows, HEADS, FILL)
    passed = score
    if upstream is not None:
        passed = read(upstream + at, exists)
    write(out + at, tl.where(score > 0, passed, tl.full((), SLOPE, score.dtype) * passed), exists)


def _scratch(y: Layout) -> Layout:
    return Layout(y.shape, "float64" if y.dtype == "float64" else "float32")


def _scoring(
    name: str, given: list[Layout], upstream: Layout | None, out: Layout, fill: float, slope: float
) -> Launch:
    (block, warps), (a, _, b, _) = TILINGS[name], given
    constants = {"a_rows": a.shape[0], "b_rows": b.shape[0], "entries": out.size, "BLOCK": block}
    options = {"HEADS": a.shape[1], "FILL": repr(float(fill)), "SLOPE": float(slope)}
    grid, arrays = triton.cdiv(out.size, block), [*given, upstream, out]
    return Launch(score_edges, grid, constants | options, arrays=arrays, num_warps=warps)


def launch(*arrays: Layout, count: int, fill: float, slope: float) -> list[Launch]:
    *given, ids, y = arrays
    name, scores = "edge_softmax", _scratch(y)
    scoring = _scoring(name, given, None, scores, fill, slope)
    return [scoring, *softmax_launches(name, scores, None, ids, y, count)]


def launch_backward(*arrays: Layout, count: int, fill: float, slope: float) -> list[Launch]:
    *given, ids, y, upstream, of_a, of_b = arrays
    name, of_scores, of_sums = "edge_softmax backward", _scratch(y), _scratch(y)
    _, sources, _, targets = given
    return [
        *softmax_launches(name, y, upstream, ids, of_scores, count),
        _scoring(name, given, of_scores, of_sums, fill, slope),
        *sum_launches(name, of_sums, None, sources, None, of_a, None),
        *sum_launches(name, of_sums, None, targets, None, of_b, None),
    ]
