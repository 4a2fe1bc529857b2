"""Equal layers are traced once, and that changes no line of the generated code."""

import dataclasses
import functools
import itertools
import types
import warnings
import weakref

import numpy as np
import pytest
from catalogue import CHECKED
from stacks import random_stack

from isolayer import Buffer, Layer, buffer, init, lower, ops, shaped, state, static
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.layers import MLP, Dense, Dropout, Residual, Sequential, TopK
from isolayer.spec import GradientWarning
from isolayer.spec.passes.lost_gradients import lost_gradients
from isolayer.spec.tracing.tracer import trace


class Holder(Layer):
    use: object = static()
    parts: list

    @shaped("batch 32")
    def forward(self, x):
        return self.use(x, *self.parts)


class Level(Layer):
    level: Buffer = buffer("", default=1.0)

    def forward(self, x, step=0):
        if step:
            self.level.assign(self.level + step)
        return x * self.level


class Ring(Layer):
    rows: Buffer = buffer("3 32", default=init.zeros)

    def forward(self, x, writes=True):
        if writes:
            self.rows.assign(ops.dynamic_update_slice(self.rows, x.sum(0)[None], 1))
        return x * self.rows.sum(0)


def raising_one(x, first, second):
    return first(x) + second(x) + second(x, 1)


def scaled(factor):
    return Sequential([Dense(32, 32), lambda x: x * factor])


def twice(make, use=lambda x, a, b: b(a(x))):
    return Holder(use, [make(), make()])


def around(child):
    return Holder(lambda x, a, b, c: c(b(a(x))), [Residual(child), Residual(child), Dense(32, 32)])


def calling(at):
    parts = [Dense(32, 32), Dense(32, 32)]
    chosen = parts[at]
    return Holder(lambda x, *_: chosen(x), parts)


class Kept(Layer):
    keep: Buffer = buffer("4", dtype=bool)

    @property
    def n(self):
        return int(self.keep.sum())

    @shaped("batch n")
    def forward(self, x):
        return 2 * x


SPECS = {
    "a captured child": Sequential([calling(0), calling(1)]),
    "a size from an array": Sequential(
        [Kept(np.arange(4) < 3), Dense(3, 2), Kept(np.arange(4) < 2)]
    ),
    "blocks": twice(lambda: Residual(Sequential([MLP([32, 8, 32]), Dropout()]))),
    "other shapes": twice(lambda: MLP([32, 32]), lambda x, a, b: a(x) + b(x[0]) + b(x)),
    "a child of one": twice(
        lambda: Residual(MLP([32, 32])), lambda x, a, b: a.body(x[0]) + a(b(x))
    ),
    "closures": Holder(lambda x, *parts: sum(f(x) for f in parts), [*map(scaled, (2, 3, 2, 2.0))]),
    "top-k inside": twice(lambda: Sequential([TopK(k=2), Dense(32, 32)])),
    "top-k before": twice(lambda: Dense(32, 32), lambda x, a, b: b(ops.keep_top_k(a(x), 2))),
    "one is assigned": twice(Level, raising_one),
    "caches": twice(Ring, lambda x, a, b: b(a(x)) + b.rows[0]),
    "one cache is written": twice(Ring, lambda x, a, b: a(x) + b(x, False) + b.rows[0]),
    "a shared child": around(Dense(32, 32)),
    "one is unused": twice(lambda: Residual(Dense(32, 32)), lambda x, a, b: (a(x), b(x))[1]),
    "given arrays": Sequential([Dense(2, 2, weight=np.eye(2) * n) for n in (1, 2)]),
    **{f"stack {number}": random_stack(number) for number in range(8)},
    "a flow": CHECKED["SplineFlow"],
}


@pytest.mark.parametrize("name", SPECS)
def test_the_code_the_arrays_and_the_lost_gradients_are_the_same(name):
    programs = [trace(SPECS[name], twins_once=once) for once in (False, True)]
    usual, quick = (print_file({"Model": p}, find_backend("torch").dialect) for p in programs)
    assert quick.source == usual.source
    np.testing.assert_equal(quick.arrays, usual.arrays)
    assert lost_gradients(programs[1]) == lost_gradients(programs[0])


def test_equal_layers_that_write_a_cache_share_their_graphs():
    spec = SPECS["caches"]
    first, second = map(trace(spec, twins_once=True).methods.get, spec.parts)
    assert first["forward"] is second["forward"]


def test_equal_layers_run_their_code_once_and_keep_their_own_values():
    runs = []

    @dataclasses.dataclass
    class Options:
        activation: object

    class Block(Dense):
        options: Options = static(default=None)

        @shaped("... n_in")
        def forward(self, x):
            runs.append(self.options.activation is abs)
            return self.options.activation(x @ self.weight + self.bias)

    blocks = [Block(2, 2, options=Options(lambda x: -x)) for _ in range(9)]
    other = Block(2, 2, weight=init.ones, options=Options(abs))
    with warnings.catch_warnings(action="error", category=GradientWarning):
        values = state(lower(Sequential([*blocks, other]), "torch"))
    assert runs.count(False) == runs.count(True) > 0
    assert len({values[f"layers.{at}.weight"].tobytes() for at in range(10)}) == 10


@pytest.mark.parametrize(
    "cached", [functools.cached_property, lambda f: property(functools.cache(f))]
)
def test_each_layer_keeps_what_it_has_cached(cached):
    numbers = itertools.count(2)

    class Lazy(Layer):
        factor = cached(lambda self: next(numbers))

        @shaped("n")
        def forward(self, x):
            return x * self.factor

    assert lower(Sequential([Lazy(), Lazy()]), "torch")([1.0]).item() == 2 * 3


class Registry:
    def __init__(self):
        self.layers = []

    def factor(self, layer):
        return 2 + self.layers.index(layer)


def ways_to_tell_layers_apart(layers):
    """Each gives 2 for the first of `layers`, and 3 for the second."""
    by_id, met, registry, module = {}, [], Registry(), types.ModuleType("settings")
    registry.layers = module.layers = layers
    weak = weakref.WeakKeyDictionary()

    class Holder:
        everyone = layers

    def helper(layer):
        return 2 + layers.index(layer)

    def in_order_of_use(layer):
        met.append(layer)
        return 2 + (layer is not met[0])

    return {
        "list": helper,
        "helper": lambda layer: helper(layer),
        "id": lambda layer: by_id.setdefault(id(layer), 2 + len(by_id)),
        "object": lambda layer: registry.factor(layer),
        "bound method": registry.factor,
        "class": lambda layer: 2 + (layer is Holder.everyone[1]),
        "module": lambda layer: 2 + module.layers.index(layer),
        "weak dict": lambda layer: weak.setdefault(layer, 2 + len(weak)),
        "filled while tracing": in_order_of_use,
    }


@pytest.mark.parametrize("as_field", [False, True])
@pytest.mark.parametrize("way", ways_to_tell_layers_apart([]))
def test_layers_that_their_code_can_tell_apart_keep_their_own_code(way, as_field):
    layers = []
    factor_of = ways_to_tell_layers_apart(layers)[way]
    outer = None if as_field else factor_of

    class Scaled(Layer):
        own: object = static()

        @shaped("...")
        def forward(self, x):
            return x * (self.own or outer)(self)

    layers += [Scaled(factor_of if as_field else None) for _ in range(2)]
    assert lower(Sequential(layers), "torch")([1.0]).tolist() == [6]
