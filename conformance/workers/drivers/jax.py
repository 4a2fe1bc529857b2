"""The driver of JAX pytrees.

A pytree with `params` and `bind` names its trainables; in any other they are all the float leaves.
One with `apply(..., training=)` gives back its new buffers, as a generated model does.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers
from jax.extend import core

from isolayer.backends import cast, move
from isolayer.conformance.checks.experiments import EAGER, SGD
from isolayer.conformance.workers.drivers import base
from isolayer.conformance.workers.drivers.base import Invocation, ModelT, Outcome
from isolayer.spec.ir.nests import Nest
from isolayer.spec.ir.values import Array

QUICK = "quick"  # jit, with less of XLA's work on the machine code
_QUICK_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def _is_array(leaf: object) -> TypeGuard[jax.Array | Array]:
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_float(leaf: object) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclass
class _Parts:
    """A pytree, with any leaves that are no arrays out of `jit`'s sight."""

    arrays: list[jax.Array | Array | None]
    rest: tuple[jax.tree_util.PyTreeDef, tuple[object, ...]]

    @classmethod
    def of(cls, model: object) -> Self:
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


def _bind(model: ModelT, params: Any) -> ModelT:
    return model.bind(params) if hasattr(model, "bind") else _with_leaves(model, params)


def _with_leaves(model: ModelT, new: Mapping[int, object]) -> ModelT:
    leaves, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(structure, [new.get(at, x) for at, x in enumerate(leaves)])


class _Signature(NamedTuple):
    """The part of a call that is static under `jit`."""

    method: str
    training: bool
    positional: int
    sizes: tuple[tuple[str, float | None], ...]  # every argument, with None for an array
    nests: tuple[tuple[str, Nest], ...]
    result: Nest | None


def _gradients(
    signature: _Signature,
    parts: _Parts,
    varied: dict[str, jax.Array],
    fixed: dict[str, jax.Array],
    upstream: list[jax.Array | None],
) -> Any:
    name, training, positional, sizes, nests, returned = signature
    call = Invocation(name, training, dict(sizes), (), positional, {}, nests, returned)
    model = parts.joined()

    def loss(params: object, varied: dict[str, jax.Array]) -> tuple[object, object]:
        tensors, after = {**fixed, **varied}, _bind(model, params)
        if hasattr(after, "apply") and base.takes_training(after.apply):
            args, kwargs = call.split(tensors)
            if name != "forward":
                kwargs["method"] = name
            result, after = after.apply(*args, **kwargs, training=training)
        else:
            result = call.on(after, tensors)
        outputs = base.as_outputs(result, call.result)
        products = [(y * g.astype(y.dtype)).sum() for y, g in base.with_upstream(outputs, upstream)]
        return sum(products) + 0.0, (outputs, _Parts.of(after))

    return jax.grad(loss, (0, 1), has_aux=True)(_params(model), varied)


def _descend(params: object, gradients: object) -> object:
    start, update, read = optimizers.momentum(SGD.rate, SGD.momentum)
    state = start(params)
    for step in range(SGD.steps):
        decayed = jax.tree.map(lambda g, p: g + SGD.weight_decay * p, gradients, read(state))
        state = update(step, decayed, state)
    return read(state)


@functools.cache
def _quick_options() -> dict[str, int]:
    try:
        jax.jit(abs, compiler_options=_QUICK_OPTIONS)(1)
    except (ValueError, RuntimeError):  # this XLA no longer has them
        return {}
    return _QUICK_OPTIONS


@functools.cache
def _jitted(
    function: Callable[..., object], execution: str, static: tuple[int, ...] = ()
) -> Callable[..., Any]:
    options = _quick_options() if execution == QUICK else None
    return jax.jit(function, static_argnums=static, compiler_options=options)


class Driver(base.Driver[Any, jax.Array, jax.Device]):
    baseline = QUICK  # an eager call compiles each op by itself
    compilers = ("jit",)
    wanted = "a pytree, such as an Equinox module or a class that is registered with jax.tree_util"

    def __init__(self, make: Callable[[], object], paths: Collection[str]) -> None:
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

    def _pytree(self) -> object:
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
    def second_device(self) -> Iterator[tuple[jax.Device, str]]:
        """Models start on the default device, which is the GPU if there is one."""
        device = jax.devices("cpu")[-1]
        yield device, f"{device}, moved from {jax.devices()[0].device_kind}"

    @staticmethod
    def allowing(dtype: str) -> AbstractContextManager[object]:
        return jax.enable_x64(dtype == "float64" or jax.config.read("jax_enable_x64"))

    @staticmethod
    def to_numpy(array: jax.Array) -> Array:
        return np.array(array)

    @staticmethod
    def device_of(array: jax.Array) -> jax.Device:
        return array.device

    def array(self, path: str) -> jax.Array:
        found = super().array(path)
        leaves = jax.tree.leaves(found)  # some libraries keep each array in a box
        return leaves[0] if len(leaves) == 1 else found

    def write(self, arrays: Mapping[str, Array]) -> None:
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
        paths |= self._paths_by_id()
        return [paths.get(id(x), "params()") for x in jax.tree.leaves(_params(self.model))]

    def trainables(self) -> set[str]:
        return set(self._trainable_paths())

    def move(self, device: jax.Device) -> None:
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

    def _arguments(self, call: Invocation, device: jax.Device | None = None) -> tuple[Any, ...]:
        fixed = jax.device_put(call.arrays(), device)
        sizes = tuple(
            (name, None if isinstance(x, np.ndarray) else x) for name, x in call.arguments.items()
        )
        varied = {name: fixed.pop(name) for name in call.float_names()}
        signature = _Signature(
            call.method, call.training, call.positional, sizes, call.nests, call.result
        )
        upstream = jax.device_put(list(call.upstream), device)
        return signature, _Parts.of(self._pytree()), varied, fixed, upstream

    def differentiate(
        self, call: Invocation, execution: str, device: jax.Device | None = None
    ) -> Outcome[jax.Array]:
        run = _gradients if execution == EAGER else _jitted(_gradients, execution, (0,))
        return self._outcome(run(*self._arguments(call, device)))

    def _outcome(self, result: Any) -> Outcome[jax.Array]:
        paths = self._trainable_paths()
        (self._last_gradients, by_input), (outputs, after) = result
        self._follow(after.joined())
        by_path = dict(zip(paths, jax.tree.leaves(self._last_gradients), strict=True))
        return Outcome(outputs, by_input, by_path)

    def train(self) -> None:
        trained = _jitted(_descend, QUICK)(_params(self.model), self._last_gradients)
        self.model = _bind(self.model, trained)

    def record(self, call: Invocation) -> tuple[Outcome[jax.Array], Iterable[jax.Array]]:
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
