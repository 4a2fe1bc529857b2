"""What keeps generated code and kernels right under JAX's sharding, `vmap` and autodiff."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from isolayer.backends.runtime.dispatch import Function
from isolayer.kernels.machinery.bound import (
    BoundKernel,
    Layout,
    Needed,
    Roles,
    Sizes,
    picked,
    replaced,
)


def on_each_shard(
    run: Callable[..., Any],
    arrays: Sequence[jax.Array],
    batched: Sequence[bool],
    can_split: Callable[[int], bool],
) -> Any:
    """Runs a kernel. XLA cannot split a custom call, and would gather the batch.

    Those that are `batched`, and then every result, have the batch as their first axis. Unless it
    `can_split` into so many shards, each device gets all of it.
    """
    meshes = (jax.typeof(each).sharding.mesh for each in arrays)
    mesh = next((each for each in meshes if not each.empty), jax.sharding.get_abstract_mesh())
    # A `shard_map` inside the user's own could not be differentiated, even over other axes.
    if mesh.manual_axes or mesh.size <= 1:
        return run(*_varying_alike(arrays))
    rows = [*itertools.compress(arrays, batched)]
    ranks = [x.ndim for x in rows] or [0]
    axes = _batch_axes(rows[0], mesh) if min(ranks) > 0 and max(ranks) > 1 else None
    count = math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))
    split = PartitionSpec(axes) if axes and (count == 1 or can_split(count)) else PartitionSpec()
    specs = tuple(split if own else PartitionSpec() for own in batched)
    if mesh.explicit_axes:
        arrays = [
            jax.reshard(each, jax.NamedSharding(mesh, spec))
            for each, spec in zip(arrays, specs, strict=True)
        ]
    by_shard = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return by_shard(*arrays)


def _batch_axes(x: jax.Array, mesh: Any) -> Any:
    if mesh.explicit_axes:
        return jax.typeof(x).sharding.spec[0]
    # The type does not say how XLA will split it, so this takes as many axes as divide the batch.
    counts = zip(mesh.axis_names, itertools.accumulate(mesh.axis_sizes, operator.mul), strict=True)
    return tuple(name for name, count in counts if len(x) % count == 0)


def split_like(shape: Sequence[Any], x: jax.Array) -> Any:
    """For `x` in another shape: each split goes to the axis that starts where its own did."""
    sharding, spec = jax.typeof(x).sharding, [None] * len(shape)
    for axis, names in enumerate(sharding.spec):
        group = (names,) if isinstance(names, str) else names or ()
        parts = math.prod(sharding.mesh.shape[name] for name in group)
        for at, size in enumerate(shape if names else ()):
            starts_there = math.prod(shape[:at]) == math.prod(x.shape[:axis])
            if starts_there and size % parts == 0 and spec[at] is None:
                spec[at] = names
                break
    return sharding.update(spec=PartitionSpec(*spec))


def is_split(x: jax.Array) -> bool:
    """Over explicit axes, where JAX asks how the result of many an op is split."""
    return any(jax.typeof(x).sharding.spec)


def reshape(x: jax.Array, shape: Sequence[Any]) -> jax.Array:
    if not is_split(x):
        return x.reshape(shape)
    return jax.lax.reshape(x, shape, out_sharding=split_like(shape, x))


def concatenate(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """The parts must be split alike, and padding is not split at all."""
    shardings = [jax.typeof(x).sharding for x in arrays]
    split = next((each for each in shardings if any(each.spec)), None)
    if split is not None and any(each.spec != split.spec for each in shardings):
        spec = [*split.spec]
        spec[axis] = None
        arrays = [jax.reshard(x, split.update(spec=PartitionSpec(*spec))) for x in arrays]
    return jax.numpy.concatenate(arrays, axis)


def by_batch(function: Callable[..., jax.Array], x: jax.Array, *others: jax.Array) -> jax.Array:
    """Leaves the inside of an op to XLA. The result's first axis is split as that of `x`."""
    own = jax.typeof(x).sharding
    if not is_split(x):
        return function(x, *others)
    result = own.update(spec=PartitionSpec(own.spec[0]))
    return jax.sharding.auto_axes(function, out_sharding=result)(x, *others)


def varying_like(results: Sequence[jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, marks the results as differing between shards wherever an array does."""
    axes = {name for x in arrays for name in jax.typeof(x).mat.varying}
    missing = (tuple(sorted(axes - jax.typeof(y).mat.varying)) for y in results)
    pairs = zip(results, missing, strict=True)
    return tuple(jax.lax.pcast(y, names, to="varying") if names else y for y, names in pairs)


def _varying_alike(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The transpose of this cast sums a replicated weight's gradient over the shards."""
    return varying_like(arrays, *arrays)


_Arrays = Sequence[jax.Array]


def with_gradient(
    function: Callable[..., jax.Array], gradient: Callable[..., _Arrays], *operands: jax.Array
) -> jax.Array:
    """`gradient(cotangent, result, *operands)` gives those of the first operands."""
    with_rule = jax.custom_vjp(function)

    def forward(*given: jax.Array) -> tuple[jax.Array, _Arrays]:
        result = with_rule(*given)  # so that a second derivative follows the rule too
        return result, (result, *given)

    def backward(saved: _Arrays, cotangent: jax.Array) -> tuple[Any, ...]:
        gradients = gradient(cotangent, *saved)
        return *gradients, *[None] * (len(operands) - len(gradients))

    with_rule.defvjp(forward, backward)
    return with_rule(*varying_like(operands, *operands))


def batched(run: Function, kernel: BoundKernel, sizes: Sizes, backward: bool) -> Function:
    """A mapped axis is one more leading axis, or else a loop. A shared matrix is never copied."""
    mapped = jax.custom_batching.custom_vmap(run)

    @mapped.def_vmap
    def _(size: int, are_mapped: Sequence[bool], *arrays: jax.Array) -> Any:
        pairs, count = list(zip(arrays, are_mapped, strict=True)), len(kernel.arguments)
        layouts = [Layout(x.shape[int(own) :], x.dtype.name) for x, own in pairs[:count]]
        # A grid cannot be empty, and a matrix's gradient would be summed over the mapped axis.
        has_rows = size > 0 and (not backward or all(kernel.batched))
        if has_rows and kernel.takes_as_rows(layouts, sizes, [not own for own in are_mapped], size):
            is_shared = [not own for own in kernel.batched] + [False for _ in arrays[count:]]
            full = (
                x if own or shared else jnp.broadcast_to(x, (size, *x.shape))
                for (x, own), shared in zip(pairs, is_shared, strict=True)
            )
            outputs = mapped(*full)
        else:

            def step(slices: Sequence[Any]) -> Any:
                return mapped(*(x if s is None else s for x, s in zip(arrays, slices, strict=True)))

            outputs = jax.lax.map(step, [_whole_rows(x) if own else None for x, own in pairs])
        return outputs, (True,) * len(outputs)

    return mapped.__call__


def _whole_rows(x: jax.Array) -> jax.Array:
    """JAX cannot loop over an axis that is split explicitly."""
    own = jax.typeof(x).sharding
    return jax.reshard(x, own.update(spec=PartitionSpec(None, *own.spec[1:]))) if own.spec[0] else x


def unless_exported(run: Function, plain: Function) -> Function:
    """An export cannot hold a callback, and only lowering can tell that it is one."""

    def either(*arrays: jax.Array) -> Any:
        traced = jax.make_jaxpr(run)(*arrays)
        ways = {"run": core.jaxpr_as_fun(traced), "plain": plain}
        return tuple(_EITHER.bind(*arrays, **ways, types=(*traced.out_avals,)))

    return either


def through_mask(run: Function) -> Function:
    """For a kernel that gives its result, and a mask of the entries that it kept."""
    select = jax.custom_jvp(run)

    @select.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
        result, kept = select(*primals)
        no_tangent = jax.custom_derivatives.zero_from_primal(kept)
        return (result, kept), (jnp.where(kept, tangents[0], 0), no_tangent)

    return lambda x: select(x)[:1]


def pullback_of(plain: Function, roles: Roles) -> Function:
    """It takes the arguments, what was saved and the cotangents, as a backward kernel does."""

    def pull_back(*arrays: jax.Array) -> Any:
        function, floats = (
            roles.of_floats(plain, arrays[: roles.arguments]),
            picked(arrays, roles.floats),
        )
        return jax.vjp(function, *floats)[1](arrays[-len(roles.float_results) :])

    return pull_back


def with_backward(
    forward: Function, backward: Callable[[Needed], Function], plain: Function, roles: Roles
) -> Function:
    """Reverse mode takes the backward kernel, and every other derivative the plain form.

    A custom_vjp would rule out forward mode. So the tangents come from a linear primitive, whose
    transpose is the kernel. Its operands are the arguments, what is saved, and the tangents.
    """
    with_rule = jax.custom_jvp(forward)

    def backward_with_rule(needed: Needed, *arrays: jax.Array) -> Any:
        run = jax.custom_jvp(backward(needed))
        run.defjvp(functools.partial(_plain_jvp, pullback_of(plain, roles)))
        return run(*arrays)

    @with_rule.defjvp
    def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
        outputs = with_rule(*primals)
        operands = *primals, *outputs[roles.first_saved :], *picked(tangents, roles.floats)
        rules = {"plain": plain, "backward": backward_with_rule, "roles": roles}
        zeros = [*map(jax.custom_derivatives.zero_from_primal, outputs)]
        found = replaced(zeros, roles.float_results, _TANGENTS.bind(*operands, **rules))
        return outputs, tuple(found)

    return lambda *arrays: with_rule(*arrays)[: roles.results]


def _plain_jvp(
    function: Function, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> Any:
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _tangents(*arrays: jax.Array, plain: Function, roles: Roles, **rules: Any) -> list[Any]:
    function, floats = (
        roles.of_floats(plain, arrays[: roles.arguments]),
        picked(arrays, roles.floats),
    )
    return list(jax.jvp(function, tuple(floats), arrays[-len(floats) :])[1])


def _types(*arrays: Any, plain: Function, roles: Roles, **rules: Any) -> list[Any]:
    results = picked(jax.eval_shape(plain, *arrays[: roles.arguments]), roles.float_results)
    return [arrays[-1].update(shape=y.shape, dtype=y.dtype, weak_type=False) for y in results]


def _transposed(
    cotangents: Sequence[jax.Array],
    *arrays: jax.Array,
    backward: Function,
    roles: Roles,
    **rules: Any,
) -> Any:
    known, tangents = arrays[: -len(roles.floats)], arrays[-len(roles.floats) :]
    needed = tuple(map(ad.is_undefined_primal, tangents))
    found = backward(needed, *known, *map(ad.instantiate_zeros, cotangents))
    return [None] * len(known) + [g if own else None for g, own in zip(found, needed, strict=True)]


def _mapped(arrays: Sequence[jax.Array], axes: Sequence[int | None], **rules: Any) -> Any:
    found = jax.vmap(functools.partial(_tangents, **rules), axes)(*arrays)
    return found, [0] * len(found)


_TANGENTS = core.Primitive("isolayer_tangents")
_TANGENTS.multiple_results = True
_TANGENTS.def_impl(_tangents)
_TANGENTS.def_abstract_eval(_types)
mlir.register_lowering(_TANGENTS, mlir.lower_fun(_tangents))
ad.primitive_jvps[_TANGENTS] = lambda primals, tangents, **rules: _plain_jvp(
    functools.partial(_tangents, **rules), primals, tangents
)
ad.primitive_transposes[_TANGENTS] = _transposed
batching.primitive_batchers[_TANGENTS] = _mapped


def _lower_either(context: Any, *operands: Any, run: Function, plain: Function, **_: Any) -> Any:
    is_export = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(plain if is_export else run)(context, *operands)


_EITHER = core.Primitive("isolayer_unless_exported")
_EITHER.multiple_results = True
_EITHER.def_impl(lambda *arrays, run, **_: run(*arrays))
_EITHER.def_abstract_eval(lambda *arrays, types, **_: types)
mlir.register_lowering(_EITHER, _lower_either)
