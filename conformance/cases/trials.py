"""Layers of one function, so that an op or a kernel can be checked by itself."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from isolayer.backends.runtime.dispatch import edge_cases
from isolayer.conformance.cases.case import Case
from isolayer.spec import Layer, Tensor, shaped
from isolayer.spec.ir.values import Array
from isolayer.spec.passes.kernel_forms import KernelForm


def as_layer(function: Callable[..., object], *shapes: str) -> Layer:
    forwards: list[Callable[..., object]] = [
        lambda self: function(),
        lambda self, a: function(a),
        lambda self, a, b: function(a, b),
        lambda self, a, b, c: function(a, b, c),
        lambda self, a, b, c, d: function(a, b, c, d),
    ]
    return type("Function", (Layer,), {"forward": shaped(*shapes)(forwards[len(shapes)])})()


def kernel_trials(form: KernelForm) -> Iterator[tuple[Layer, Case]]:
    """A kernel by itself at the edges of its blocks, which a spec's own sizes may miss."""
    for arrays, sizes in edge_cases(form.op.name, dict(form.attributes)):
        arrays = tuple(x if x.dtype == bool else x.astype(np.float32) for x in arrays)
        shapes = (_pattern(x) for x in arrays)
        layer = as_layer(functools.partial(_call, form, sizes), *shapes)
        yield layer, Case(dict(zip("abcd", arrays, strict=False)))


def _pattern(x: Array) -> str:
    sizes = " ".join(map(str, x.shape))
    return f"bool[{sizes}]" if x.dtype == bool else sizes


def _call(form: KernelForm, sizes: tuple[int, ...], *arrays: Tensor) -> object:
    return form.call(*arrays, *sizes)
