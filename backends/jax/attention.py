"""Attention in JAX. `jax.nn.dot_product_attention` holds every score on a CPU, and gives the mean
of the values to a query that may look nowhere.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from isolayer.backends.jax.functions import wide
from isolayer.backends.jax.transforms import is_split, reshape, varying_like
from isolayer.backends.runtime.attention import (
    Operands,
    Tiles,
    Tools,
    attend_whole,
    block_size,
    is_large_cache,
    is_long,
    is_step,
    may_hide_keys,
)


def _matmul(a: jax.Array, b: jax.Array, transpose_a: bool, transpose_b: bool) -> jax.Array:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _sum_like(x: jax.Array, like: jax.Array) -> jax.Array:
    x = x.sum(range(x.ndim - like.ndim))
    return x.sum([axis for axis, size in enumerate(like.shape) if size == 1], keepdims=True)


def _add_at(stack: jax.Array, at: Any, x: jax.Array) -> jax.Array:
    old = jax.lax.dynamic_index_in_dim(stack, at, keepdims=False)
    return jax.lax.dynamic_update_index_in_dim(stack, old + x, at, 0)


_TOOLS = Tools(
    shape=jnp.shape,
    reshape=reshape,
    moveaxis=jnp.moveaxis,
    concat=jnp.concatenate,
    arange=jnp.arange,
    cast=jnp.astype,
    wide=wide,
    where=jnp.where,
    exp=jnp.exp,
    maximum=jnp.maximum,
    minimum=jnp.minimum,
    max=lambda x: x.max(-1, keepdims=True),
    sum=lambda x: x.sum(-1, keepdims=True),
    any=lambda x, axis=-1: x.any(axis, keepdims=True),
    softmax=jax.nn.softmax,
    matmul=_matmul,
    sum_like=_sum_like,
    window=lambda x, start, size, axis: jax.lax.dynamic_slice_in_dim(x, start, size, x.ndim + axis),
    loop=lambda count, step, state: jax.lax.fori_loop(0, count, step, state),
    blanks=lambda count, like: jnp.broadcast_to(jnp.zeros_like(like), (count, *like.shape)),
    add_at=_add_at,
    stacked=lambda stack: stack,
)


def _goes_by_tiles(query: jax.Array, key: jax.Array, value: jax.Array, offset: Any) -> bool:
    time, source = query.shape[-2], key.shape[-2]
    is_known = isinstance(time, int) and isinstance(source, int)  # an export may leave them open
    if not is_known or 0 in (*query.shape, *key.shape, *value.shape):
        return False
    return is_long(time, source) or (offset is not None and is_large_cache(source))


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    offset: Any = None,
    grouped: bool = False,
) -> jax.Array:
    block = block_size() if _goes_by_tiles(query, key, value, offset) else None
    # Even an int is traced, so that decoding eagerly does not compile at each step.
    return _attention(query, key, value, mask, offset, causal, scale, grouped, block)


@functools.partial(jax.jit, static_argnames=("causal", "scale", "grouped", "block"))
def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    offset: Any,
    causal: bool,
    scale: float | None,
    grouped: bool,
    block: int | None,
) -> jax.Array:
    depth = query.shape[-1]
    usual = (max(depth, 1) if isinstance(depth, int) else jnp.asarray(depth)) ** -0.5
    query = query * (usual if scale is None else scale)
    mask = None if mask is None else jnp.atleast_2d(mask)
    given = Operands(query, key, value, mask, 0 if causal and offset is None else offset)
    if block is None:
        is_worth_a_branch = (
            is_step(query.shape[-2], key.shape[-2])
            and may_hide_keys(given)
            and jax.default_backend() == "cpu"  # elsewhere a branch waits for the device
            and not any(map(is_split, (query, key, value)))
        )
        return _step(grouped, given) if is_worth_a_branch else attend_whole(_TOOLS, given, grouped)
    arrays, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, given))

    def run(*arrays: jax.Array) -> jax.Array:
        alike = jax.tree.unflatten(structure, varying_like(arrays, *arrays))
        return _by_tiles(grouped, block, alike)[0].astype(query.dtype)

    if not any(map(is_split, arrays)):
        return run(*arrays)
    [result] = jax.make_jaxpr(lambda: attend_whole(_TOOLS, given, grouped))().out_avals
    return jax.sharding.auto_axes(run, out_sharding=result.sharding)(*arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _step(grouped: bool, given: Operands) -> jax.Array:
    """Clears the keys and values that no query sees only if the result is not finite."""
    whole = functools.partial(attend_whole, _TOOLS, grouped=grouped)

    @jax.custom_batching.custom_vmap
    def attend(given: Operands) -> jax.Array:
        y = whole(given, clears=False)
        return jax.lax.cond(jnp.isfinite(y).all(), lambda: y, lambda: whole(given))

    @attend.def_vmap
    def for_each(size: int, is_mapped: Sequence[Operands], given: Operands) -> Any:
        """A mapped branch would take both sides."""
        axes = jax.tree.map(lambda flag: 0 if flag else None, is_mapped[0])
        return jax.vmap(whole, (axes,), axis_size=size)(given), True

    return attend(given)


@_step.defjvp
def _step_jvp(grouped: bool, primals: Sequence[Operands], tangents: Sequence[Operands]) -> Any:
    return jax.jvp(functools.partial(attend_whole, _TOOLS, grouped=grouped), primals, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_tiles(grouped: bool, block: int, given: Operands) -> list[jax.Array]:
    return Tiles(_TOOLS, given, grouped, block).forward()


def _by_tiles_jvp(
    grouped: bool, block: int, primals: Sequence[Operands], tangents: Sequence[Operands]
) -> Any:
    """Reverse mode goes by tiles, and every other derivative holds the scores whole."""
    [given], [moved] = primals, tangents
    results = _by_tiles(grouped, block, given)
    names = [name for name, x in moved._asdict().items() if isinstance(x, jax.Array)]
    arrays, structure = jax.tree.flatten(given)

    def whole(arrays: Sequence[jax.Array]) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
        own = jax.tree.unflatten(structure, arrays)

        def attend(*floats: jax.Array) -> jax.Array:
            changed = own._replace(**dict(zip(names, floats, strict=True)))
            return wide(attend_whole(_TOOLS, changed, grouped))

        return attend, [getattr(own, name) for name in names]

    def push(known: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> jax.Array:
        return jax.jvp(*whole(known[len(results) :]), [*tangents])[1]

    def pull_whole(known: Sequence[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        attend, floats = whole(known[len(results) :])
        return [*jax.vjp(attend, *floats)[1](cotangent)]

    @jax.custom_jvp
    def pull(known: Sequence[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        tiles = Tiles(_TOOLS, jax.tree.unflatten(structure, known[len(results) :]), grouped, block)
        found = tiles.backward(known[: len(results)], cotangent, "mask" in names)
        return [found[Operands._fields.index(name)] for name in names]

    pull.defjvp(functools.partial(jax.jvp, pull_whole))
    zeros = [*map(jax.custom_derivatives.zero_from_primal, results)]
    if names:
        known, linear = [*results, *arrays], [getattr(moved, name) for name in names]
        zeros[0] = _TANGENT.bind(*known, *linear, count=len(known), push=push, pull=pull)
    return results, zeros


_by_tiles.defjvp(_by_tiles_jvp, symbolic_zeros=True)


def _pushed(*arrays: jax.Array, count: int, push: Callable[..., jax.Array], **_: Any) -> jax.Array:
    return push([*arrays[:count]], [*arrays[count:]])


def _pushed_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **rules: Any) -> Any:
    filled = [*map(ad.instantiate_zeros, tangents)]
    return jax.jvp(functools.partial(_pushed, **rules), [*primals], filled)


def _pulled(cotangent: Any, *arrays: Any, count: int, pull: Callable[..., Any], **_: Any) -> Any:
    found = pull([*arrays[:count]], ad.instantiate_zeros(cotangent))
    pairs = zip(found, arrays[count:], strict=True)
    return [None] * count + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


def _pushed_for_each(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], count: int, push: Any, pull: Any
) -> Any:
    """It stays one primitive, so the gradient of a mapped call goes by tiles too."""
    pairs = [*zip(arrays, axes, strict=True)]
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    result, *linear = (batching.bdim_at_front(*pair, size) for pair in [pairs[0], *pairs[count:]])
    push, pull = (jax.vmap(rule, ([0, *axes[1:count]], 0)) for rule in (push, pull))
    return _TANGENT.bind(result, *arrays[1:count], *linear, count=count, push=push, pull=pull), 0


# A custom_vjp would rule out forward mode. This is linear in all but its first `count` operands,
# which begin with the result whose tangent it gives.
_TANGENT = core.Primitive("isolayer_attention_tangent")
_TANGENT.def_impl(_pushed)
_TANGENT.def_abstract_eval(lambda result, *others, **rules: result)
mlir.register_lowering(_TANGENT, mlir.lower_fun(_pushed, multiple_results=False))
ad.primitive_jvps[_TANGENT] = _pushed_jvp
ad.primitive_transposes[_TANGENT] = _pulled
batching.primitive_batchers[_TANGENT] = _pushed_for_each
