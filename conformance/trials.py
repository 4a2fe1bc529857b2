"""Wraps a plain function of tensors as a layer, so that one op can be checked by itself."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from isolayer.backends.fast_ops import edge_shapes
from isolayer.conformance import styles
from isolayer.conformance.cases import Case
from isolayer.conformance.subject import Subject
from isolayer.spec import Layer, Tensor, ops, shaped, static
from isolayer.spec.ops.record import OPS


def as_layer(function: Callable[..., Any], *shapes: str) -> Layer:
    forwards: list[Callable[..., Any]] = [
        lambda self: function(),
        lambda self, a: function(a),
        lambda self, a, b: function(a, b),
        lambda self, a, b, c: function(a, b, c),
    ]
    return type("Function", (Layer,), {"forward": shaped(*shapes)(forwards[len(shapes)])})()


class KernelAlone(Layer):
    op: str = static()
    attributes: tuple[tuple[str, Any], ...] = static()

    @shaped("rows width")
    def forward(self, x: Tensor, k: int) -> Tensor:
        ops.require(k <= x.shape[-1], "k is above the width.")
        return OPS[self.op](x, k, **dict(self.attributes))


def kernel_trials(subject: Subject) -> Iterator[tuple[Layer, list[Case]]]:
    """Each kernel of a spec at the edges of its blocks, which the spec's own sizes may miss."""
    uses = {(n.op.name, tuple(n.attributes.items())): None for n in subject.applied() if n.op.plain}
    rng = np.random.default_rng(subject.seed)
    for name, attributes in uses if not isinstance(subject.spec, KernelAlone) else ():
        cases = []
        for shape in edge_shapes(name):
            # Every entry has rivals, and the winners stand at both ends of a row.
            x = np.round(styles.normal(rng, np.ones(shape)) * 16) / 16
            x[..., [0, -1]], x[..., -2] = 8, 0
            cases.append(Case({"x": x.astype(np.float32), "k": shape[-1] // 3}))
        yield KernelAlone(name, attributes), cases
