"""Differentiates, trains and places JAX pytrees for the conformance suite.

A pytree with `params` and `bind` names its trainables; in any other they are all the float leaves.
One with `apply(..., training=)` gives back its new buffers, as a generated model does.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers
from jax.extend import core
from numpy.typing import NDArray

from isolayer.backends import cast, move
from isolayer.conformance.workers.drivers import base

QUICK = "quick"  # jit, with less of XLA's work on the machine code
_QUICK_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_float(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclass
class _Parts:
    """A pytree, with any leaves that are no arrays out of `jit`'s sight."""

    arrays: list[Any]
    rest: Any

    @classmethod
    def of(cls, model: Any) -> Self:
        leaves, structure = jax.tree.flatten(model)
        others = tuple(None if _is_array(x) else x for x in leaves)
        return cls([x if _is_array(x) else None for x in leaves], (structure, others))

    def joined(self) -> Any:
        structure, others = self.rest
        pairs = zip(self.arrays, others, strict=True)
        return jax.tree.unflatten(structure, [other if x is None else x for x, other in pairs])


def _params(model: Any) -> Any:
    if hasattr(model, "bind"):
        return model.params()
    return {at: x for at, x in enumerate(jax.tree.leaves(model)) if _is_float(x)}


def _bind(model: Any, params: Any) -> Any:
    return model.bind(params) if hasattr(model, "bind") else _with_leaves(model, params)


def _with_leaves(model: Any, new: Mapping[int, Any]) -> Any:
    leaves, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(structure, [new.get(at, x) for at, x in enumerate(leaves)])


def _gradients(form: Any, parts: _Parts, varied: Any, fixed: Any, upstream: Any) -> Any:
    name, training, positional, given = form
    call, model = (
        base.Invocation(name, training, dict(given), (), positional, {}),
        parts.joined(),
    )

    def loss(params: Any, varied: Any) -> Any:
        (args, kwargs), after = call.split({**fixed, **varied}), _bind(model, params)
        if hasattr(after, "apply") and base.mode_keyword(after.apply, training):
            kwargs |= {} if name == "forward" else {"method": name}
            result, after = after.apply(*args, **kwargs, training=training)
        else:
            method = base.bound_method(after, name)
            result = method(*args, **kwargs, **base.mode_keyword(method, training))
        outputs = base.as_outputs(result)
        products = [(y * g.astype(y.dtype)).sum() for y, g in base.with_upstream(outputs, upstream)]
        return sum(products) + 0.0, (outputs, _Parts.of(after))

    return jax.grad(loss, (0, 1), has_aux=True)(_params(model), varied)


def _descend(params: Any, gradients: Any) -> Any:
    start, update, read = optimizers.momentum(base.LEARNING_RATE, base.MOMENTUM)
    state = start(params)
    for step in range(base.STEPS):
        decayed = jax.tree.map(lambda g, p: g + base.WEIGHT_DECAY * p, gradients, read(state))
        state = update(step, decayed, state)
    return read(state)


@functools.cache
def _quick_options() -> dict[str, Any]:
    try:
        jax.jit(abs, compiler_options=_QUICK_OPTIONS)(1)
    except (ValueError, RuntimeError):  # this XLA no longer has them
        return {}
    return _QUICK_OPTIONS


@functools.cache
def _jitted(function: Callable[..., Any], manner: str, static: tuple[int, ...] = ()) -> Any:
    options = _quick_options() if manner == QUICK else None
    return jax.jit(function, static_argnums=static, compiler_options=options)


class Driver(base.Driver):
    baseline = QUICK  # an eager call compiles each op by itself
    compilers = ("jit",)
    wanted = "a pytree, such as an Equinox module or a class that is registered with jax.tree_util"

    def __init__(self, make: Callable[[], Any], paths: Collection[str]) -> None:
        super().__init__(make, paths)
        self._tell_leaves_apart()

    def _tell_leaves_apart(self) -> None:
        """Paths are matched with leaves by identity, so no array may stand in two places."""
        leaves = jax.tree.leaves(self.model)
        last = {id(x): at for at, x in enumerate(leaves)}
        repeats = {
            at: x.copy() for at, x in enumerate(leaves) if _is_array(x) and last[id(x)] != at
        }
        self.model = _with_leaves(self.model, repeats)

    def _pytree(self) -> Any:
        return self.model

    def _follow(self, pytree: Any) -> None:
        self.model = pytree
        self._tell_leaves_apart()

    def _is_a_model(self) -> bool:
        """One with no fields may be any callable."""
        return self.model is not None and not (
            self.paths and jax.tree_util.all_leaves([self.model])
        )

    @staticmethod
    def prepare() -> list[str]:
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_traceback_in_locations_limit", 0)  # they slow every lowering
        jax.config.update("jax_default_matmul_precision", "highest")
        return [each.device_kind for each in jax.devices() if each.platform != "cpu"]

    @contextmanager
    def second_device(self) -> Iterator[tuple[Any, str]]:
        """Models start on the default device, which is the GPU if there is one."""
        device = jax.devices("cpu")[-1]
        yield device, f"{device}, moved from {jax.devices()[0].device_kind}"

    @staticmethod
    def allowing(dtype: str) -> AbstractContextManager[Any]:
        return jax.enable_x64(dtype == "float64" or jax.config.read("jax_enable_x64"))

    @staticmethod
    def to_numpy(array: Any) -> NDArray[Any]:
        return np.array(array)

    @staticmethod
    def device_of(array: Any) -> Any:
        return array.device

    def array(self, path: str) -> Any:
        found = super().array(path)
        leaves = jax.tree.leaves(found)  # some libraries keep each array in a box
        return leaves[0] if len(leaves) == 1 else found

    def write(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        places, new = {id(x): at for at, x in enumerate(jax.tree.leaves(self.model))}, {}
        for path, values in arrays.items():
            old = self.array(path)
            values = np.array(values, np.asarray(old).dtype)
            values = jax.device_put(values) if isinstance(old, jax.Array) else values
            if id(old) in places:
                new[places[id(old)]] = values
            else:
                base.replace_attribute(self.model, path, values)
        self.model = _with_leaves(self.model, new)

    def _trainable_paths(self) -> list[str]:
        paths = {
            id(x): jax.tree_util.keystr(key) for key, x in jax.tree.leaves_with_path(self.model)
        }
        paths |= {id(self.array(path)): path for path in self.paths}
        return [paths.get(id(x), "params()") for x in jax.tree.leaves(_params(self.model))]

    def trainables(self) -> set[str]:
        return set(self._trainable_paths())

    def move(self, device: Any) -> None:
        if self.is_generated:
            self.model = move(self.model, device)
        else:
            self.model = jax.device_put(_Parts.of(self.model), device).joined()

    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        if self.is_generated:
            self.model = cast(self.model, dtype)
            return
        kept = {id(self.array(path)) for path in fixed}
        self.model = jax.tree.map(
            lambda x: x.astype(dtype) if _is_float(x) and id(x) not in kept else x, self.model
        )

    def restore(self, source: Self) -> None:
        saved = jax.device_get(_Parts.of(source.model).arrays)
        self.model = _Parts(jax.device_put(saved), _Parts.of(self.model).rest).joined()

    def _arguments(self, call: base.Invocation, device: Any = None) -> tuple[Any, ...]:
        fixed = jax.device_put(call.arrays(), device)
        given = tuple((name, None if name in fixed else x) for name, x in call.arguments.items())
        varied = {name: fixed.pop(name) for name in call.float_names()}
        form = call.method, call.training, call.positional, given
        upstream = jax.device_put(list(call.upstream), device)
        return form, _Parts.of(self._pytree()), varied, fixed, upstream

    def differentiate(self, call: base.Invocation, manner: str, device: Any = None) -> base.Outcome:
        run = _gradients if manner == base.EAGER else _jitted(_gradients, manner, (0,))
        return self._outcome(run(*self._arguments(call, device)))

    def _outcome(self, result: Any) -> base.Outcome:
        paths = self._trainable_paths()
        (self._slopes, by_input), (outputs, after) = result
        self._follow(after.joined())
        by_path = dict(zip(paths, jax.tree.leaves(self._slopes), strict=True))
        return base.Outcome(outputs, by_input, by_path)

    def train(self) -> None:
        self.model = _bind(self.model, _jitted(_descend, QUICK)(_params(self.model), self._slopes))

    def record(self, call: base.Invocation) -> tuple[base.Outcome, Iterable[Any]]:
        run = functools.partial(_gradients, *self._arguments(call))
        with jax.disable_jit():  # which also unrolls loops
            traced, like = jax.make_jaxpr(run, return_shape=True)()
        named = [x for equation in traced.jaxpr.eqns for x in equation.outvars]
        kept = [x for x in named if not isinstance(x, core.DropVar) and _is_numeric(x.aval)]
        wider = traced.jaxpr.replace(outvars=[*kept, *traced.jaxpr.outvars])
        everything = core.jaxpr_as_fun(core.ClosedJaxpr(wider, traced.consts))
        arrays = jax.jit(everything, compiler_options=_quick_options())()
        result = jax.tree.unflatten(jax.tree.structure(like), arrays[len(kept) :])
        return self._outcome(result), arrays[: len(kept)]


def _is_numeric(value: Any) -> bool:
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.number, jnp.bool))
