"""The work that is timed: a spec, its inputs, and its peers."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.kernels import peers
from benchmarks.kernels.calls import EagerWork, own_work
from isolayer.backends import lower, state
from isolayer.backends.live.timed_call import Work
from isolayer.layers import Dense, MaskedDense, Sequential, TopK
from isolayer.spec import Layer, Tensor, init, ops, shaped

BACKENDS = ("torch", "jax", "tensorflow")
TOP_K_SHAPES = (32, 100_352, 10_035), (2048, 4096, 32), (100_352, 64, 8)  # rows, width and k


class Case(NamedTuple):
    name: str
    spec: Layer
    inputs: Sequence[np.ndarray]
    backward: bool
    # By name, the backend and a function that makes the peer's work.
    peers: Mapping[str, tuple[str, Callable[[], Work]]]
    agrees: bool = True  # the peers give the same numbers
    most_rounds: int = sys.maxsize  # on a CPU, where a call may take seconds


class Distances(Layer):
    @shaped("n d")
    def forward(self, x: Tensor) -> Tensor:
        return ops.nearest(x, 16)[0]


class Spline(Layer):
    @shaped("...", "... 16", "... 16", "... 15")
    def forward(self, x: Tensor, widths: Tensor, heights: Tensor, slopes: Tensor) -> Any:
        return ops.spline(x, widths, heights, slopes, 5)


class Recurrence(Layer):
    @shaped("batch time width", "batch time width")
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.linear_recurrence(a, b, axis=1)


class Loss(Layer):
    @shaped("rows d", "d classes", "int[rows]")
    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return ops.linear_cross_entropy(x, weight, labels)


class Grouped(Layer):
    @shaped("rows n_in", "groups n_in n_out", "int[rows]")
    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return ops.grouped_matmul(x, weights, ids)


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _in_each(make: Callable[[str], Any], arrays: Sequence[np.ndarray], backward: bool) -> Any:
    def work(backend: str) -> Work:
        return Work(make(backend), arrays, backward)

    return {backend: (backend, functools.partial(work, backend)) for backend in BACKENDS}


def _top_k(name: str, x: np.ndarray, k: int) -> Case:
    return Case(name, TopK(k=k), [x], False, _in_each(lambda b: peers.top_k(b, k), [x], False))


def _recurrence(*shape: int) -> Case:
    given = [np.random.default_rng(0).random(shape, np.float32), normal(*shape)]
    others = {
        "lax.scan": ("jax", lambda: Work(peers.recurrence_by_scan, given, True)),
        "associative_scan": ("jax", lambda: Work(peers.recurrence_in_parallel, given, True)),
        "a loop": ("torch", lambda: EagerWork(peers.recurrence_by_loop, given, True)),
    }
    name = "linear recurrence, {:,} x {:,} x {:,}".format(*shape)
    return Case(name, Recurrence(), given, True, others)


def _cross_entropy(rows: int, width: int, classes: int) -> Case:
    labels = np.random.default_rng(0).integers(classes, size=rows)
    given = [normal(rows, width), normal(width, classes) / width**0.5, labels]
    unfused = {
        f"unfused on {b}": (b, functools.partial(own_work, Loss(), given, True, b, "off"))
        for b in BACKENDS
    }
    name = f"cross entropy, {rows:,} x {width:,} to {classes:,}"
    return Case(name, Loss(), given, True, unfused, most_rounds=3)


def _grouped(rows: int, groups: int, n_in: int, n_out: int) -> Case:
    ids = np.random.default_rng(0).integers(groups, size=rows)
    given = [normal(rows, n_in), normal(groups, n_in, n_out) / n_in**0.5, ids]
    loop = "torch", lambda: EagerWork(peers.product_by_groups, given, True)
    name = f"grouped product, {rows:,} x {n_in:,} to {n_out:,}, {groups} groups"
    return Case(name, Grouped(), given, True, {"a loop": loop})


def cases(for_gpu: bool = False) -> Iterator[Case]:
    for rows, width, k in TOP_K_SHAPES:
        yield _top_k(f"top {k:,} of {rows:,} x {width:,}", normal(rows, width), k)

    x, spec = normal(1024, 16_384), Sequential([TopK(k=32), Dense(16_384, 512, bias=None)])
    arrays = x, state(lower(spec, "numpy"))["layers.1.weight"].astype(np.float32)
    others = _in_each(lambda backend: peers.top_k_product(backend, 32), arrays, True)
    yield Case("top 32 of 1,024 x 16,384, to 512", spec, [x], True, others)

    points = [normal(8192, 64)]
    cdist = "torch", lambda: EagerWork(peers.cdist_and_topk(16), points, True)
    yield Case("16 neighbours of 8,192 x 64", Distances(), points, True, {"cdist + topk": cdist})

    given = [normal(16_384, 8, *last) for last in ((), (16,), (16,), (15,))]
    given[2] = given[2][::-1].copy()
    splines = {
        "nflows": ("torch", lambda: EagerWork(peers.nflows_spline(5), given, True)),
        "zuko": ("torch", lambda: Work(peers.zuko_spline(5), given, True)),
        "pzflow": ("jax", lambda: Work(peers.pzflow_spline(5), given, True)),
    }
    splines = {name: peer for name, peer in splines.items() if importlib.util.find_spec(name)}
    for backend in BACKENDS if for_gpu else ():
        unfused = functools.partial(own_work, Spline(), given, True, backend, "off")
        splines[f"unfused on {backend}"] = backend, unfused
    yield Case("spline, 16,384 x 8, 16 bins", Spline(), given, True, splines, agrees=False)

    rows = 64 if for_gpu else 256  # the most for which "auto" takes the GPU's kernel
    x, spec = normal(rows, 1024), MaskedDense(1024, 1024, init.bernoulli(0.5), "relu")
    fields = state(lower(spec, "numpy"))
    arrays = x, *(fields[name].astype(np.float32) for name in ("weight", "bias"))
    others = _in_each(lambda backend: peers.masked_dense(backend, fields["mask"]), arrays, True)
    yield Case(f"MaskedDense, {rows} x 1,024 to 1,024", spec, [x], True, others)

    yield _recurrence(8, 2048, 256)
    yield _grouped(8192, 16, 512, 1024)
    yield _cross_entropy(4096, 576, 49_152)
