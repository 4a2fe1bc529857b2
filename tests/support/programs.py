"""Random programs. Each op is a result of some record's trial, so every record takes part."""

import dataclasses
import functools
import random
from typing import NamedTuple

import numpy as np

from isolayer.backends import lower
from isolayer.conformance.cases.extremes import special_cases
from isolayer.conformance.cases.generator import generators
from isolayer.conformance.cases.shapes import admissible_shapes
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.workers.drivers.base import as_outputs
from isolayer.spec import Buffer, Layer, SpecError, Trainable, buffer, init, ops, shaped, trainable
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import fits, is_group
from isolayer.spec.ir.graph import Apply, Fused
from isolayer.spec.ops import control_flow
from isolayer.spec.ops.fused_ops import FUSED_OPS
from isolayer.spec.ops.record import OPS
from isolayer.spec.tracing.tracer import trace

RECORDS = [*OPS.values(), *FUSED_OPS.values()]
# Several records may share a trial.
TRIALS = dict(
    {id(t): (f"{op.name}-{i}", t) for op in RECORDS[::-1] for i, t in enumerate(op.trials)}.values()
)
TRIALS |= control_flow.TRIALS
_MOST_ENTRIES, _LARGEST = 600, 1000


def records_in(spec):
    program = trace(spec)
    nodes = (node for layer in program.paths for node in program.nodes(layer))
    return {node.op for node in nodes if isinstance(node, Apply | Fused)}


class Step(NamedTuple):
    trial: str
    result: int
    operands: tuple  # an int is the input (0) or an earlier step; a string names a field


class Weight(Layer):
    shape: tuple
    value: Trainable = trainable("shape", default=init.normal(1.0))


class Flags(Layer):
    shape: tuple
    value: Buffer = buffer("shape", dtype=bool, default=init.bernoulli(0.5))


class Indices(Layer):
    shape: tuple
    value: Buffer = buffer("shape", dtype=int)


class Program(Layer):
    sizes: tuple
    steps: tuple
    fields: dict
    without_gradient = ("fields",)  # chance may hand a weight to a comparison alone

    @shaped("sizes")
    def forward(self, x):
        values = [x]
        for step in self.steps:
            operands = [
                self.fields[i].value if isinstance(i, str) else values[i] for i in step.operands
            ]
            values.append(as_outputs(TRIALS[step.trial].call(*operands))[step.result])
        used = {i for step in self.steps for i in step.operands}
        return tuple(ops.copy(y) for i, y in enumerate(values) if i not in used)


@functools.cache
def _alone(name):
    """A trial's reference, its patterns, and shapes that suit it."""
    spec = as_layer(TRIALS[name].call, *TRIALS[name].shapes)
    method = trace(spec).methods[spec]["forward"]
    choices = admissible_shapes(method, next(iter(method.graphs)), 0, deep=True)
    shapes = [c["a"] for c in choices if 1 < np.prod(c["a"]) <= _MOST_ENTRIES]
    return lower(spec, "numpy"), [p.pattern for p in method.parameters], shapes


@functools.cache
def _results():
    """Each result of each trial. Programs take turns to be built around one."""
    specs = {name: as_layer(trial.call, *trial.shapes) for name, trial in TRIALS.items()}
    graphs = {
        k: next(iter(trace(s).methods[s]["forward"].graphs.values())) for k, s in specs.items()
    }
    return [(name, at) for name, graph in graphs.items() for at in range(len(graph.results))]


class _Builder:
    def __init__(self, draw, shape):
        self.draw, self.rng = draw, np.random.default_rng(draw.getrandbits(32))
        self.values, self.steps, self.fields = [self.rng.normal(size=shape)], [], {}

    def add(self, name, result):
        """Whether the op fits after those so far, and gives moderate numbers."""
        (reference, patterns, _), sizes, operands, fields = _alone(name), {}, {}, {}
        for at, pattern in enumerate(patterns):
            suited = [
                i
                for i, x in enumerate(self.values)
                if dtypes.kind_of(x.dtype) == pattern.dtype
                and fits(x.shape, pattern.entries, {**sizes})
            ]
            if suited and (not at or self.draw.random() < 0.5):
                i = suited[-1] if self.draw.random() < 0.75 else self.draw.choice(suited)
                fits(self.values[i].shape, pattern.entries, sizes)
                operands[at] = i, self.values[i]
            else:
                key = f"{len(self.steps)}_{at}"
                fields[key], x = self._field(pattern, sizes)
                operands[at] = key, x
        try:
            y = as_outputs(reference(*(x for _, x in operands.values())))[result]
        except SpecError:
            return False
        is_joined = len(fields) < len(patterns) or (not self.steps and patterns[0].dtype != "float")
        is_finite = not np.any(np.abs(y.astype(float)) > _LARGEST)
        if not (
            (is_joined or self.draw.random() < 0.1) and 0 < y.size <= _MOST_ENTRIES and is_finite
        ):
            return False
        self.values.append(y)
        self.fields |= fields
        self.steps.append(Step(name, result, tuple(i for i, _ in operands.values())))
        return True

    def _field(self, pattern, sizes):
        shape = ()
        for entry in pattern.entries:
            size = self.draw.choice((2, 3, 4))
            size = (
                entry
                if isinstance(entry, int)
                else sizes.setdefault(entry, (size,) if is_group(entry) else size)
            )
            shape += size if isinstance(size, tuple) else (size,)
        if pattern.dtype == "float":
            return Weight(shape), self.rng.normal(size=shape)
        if pattern.dtype == "bool":
            return Flags(shape), self.rng.random(shape) < 0.5
        indices = self.rng.integers(-2, 3, shape)
        return Indices(shape, indices), indices


def random_program(number):
    """A spec of 3 to 10 ops; and in one shape, a fifth of its usual cases and two special ones."""
    draw, focus = random.Random(number), _results()[number % len(_results())]
    for attempt in range(1000):
        builder = _Builder(draw, draw.choice(_alone(focus[0])[2]))
        length = draw.randint(3, 10)
        place = 0 if attempt > 5 else draw.randrange(length)
        for at in range(length):
            if at == place and not any(builder.add(*focus) for _ in range(8)):
                break
            while len(builder.steps) <= at:
                builder.add(*draw.choice(_results()))
        else:
            shape = builder.values[0].shape
            # Every other program knows its sizes only at run time.
            sizes = (
                tuple(f"n{axis}" for axis in range(len(shape))) if draw.random() < 0.5 else shape
            )
            spec = Program(sizes, tuple(builder.steps), builder.fields)
            domains = {name: (n, n) for name, n in zip(sizes, shape, strict=True) if name != n}
            try:
                [generator] = generators(TracedSpec(spec, number % 4), 25, domains)
            except SpecError:  # for example, a run-time size of 1 does not broadcast
                continue
            cases = [*map(generator.usual_case, range(number % 5, 25, 5))]
            cases += [special.draw() for special in special_cases(generator)][number % 3 :: 3]
            return spec, [dataclasses.replace(case, training=False) for case in cases]
    raise AssertionError(f"no program fits around {focus}")
