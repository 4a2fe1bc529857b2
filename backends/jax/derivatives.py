"""Gives kernels every transformation of JAX's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]  # from arrays to a tuple of them


def batched(run: Function, is_product: bool, backward: bool) -> Function:
    """A mapped axis is one more leading axis, or else a loop. A shared matrix is never copied."""
    mapped = jax.custom_batching.custom_vmap(run)

    @mapped.def_vmap
    def _(size: int, are_mapped: Sequence[bool], *arrays: jax.Array) -> Any:
        pairs = list(zip(arrays, are_mapped, strict=True))
        # A grid cannot be empty, and a matrix's gradient would be summed over the mapped axis.
        if not size or (is_product and (backward or any(are_mapped[1:]))):

            def step(slices: Sequence[Any]) -> Any:
                return mapped(*(x if s is None else s for x, s in zip(arrays, slices, strict=True)))

            outputs = jax.lax.map(step, [x if own else None for x, own in pairs])
        elif is_product:
            outputs = mapped(*arrays)
            return outputs, tuple(y.ndim > 1 for y in outputs)  # a blank note has no rows
        else:
            full = (x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in pairs)
            outputs = mapped(*full)
        return outputs, (True,) * len(outputs)

    return mapped.__call__


def through_mask(run: Function) -> Function:
    """For a kernel that gives its result, and a mask of the entries that it kept."""
    select = jax.custom_jvp(run)

    @select.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
        result, kept = select(*primals)
        no_tangent = jax.custom_derivatives.zero_from_primal(kept)
        return (result, kept), (jnp.where(kept, tangents[0], 0), no_tangent)

    return lambda x: select(x)[:1]


def pullback_of(plain: Function, count: int, flags: int, notes: int) -> Function:
    """It takes `count` floats, flags, notes and upstream gradients, as a backward kernel does."""

    def pull_back(*arrays: jax.Array) -> Any:
        varied = _with_flags(plain, arrays[count : count + flags])
        return jax.vjp(varied, *arrays[:count])[1](arrays[count + flags + notes :])

    return pull_back


def _with_flags(plain: Function, flags: Sequence[Any]) -> Function:
    return lambda *floats: plain(*floats, *flags)


def with_backward(
    forward: Function, backward: Function, plain: Function, count: int, flags: int, notes: int
) -> Function:
    """Reverse mode takes the backward kernel, and every other derivative the plain form.

    A custom_vjp would rule out forward mode. So the tangents come from a linear primitive, whose
    transpose is the kernel. Its operands are the arrays, the notes, and the floats' tangents.
    """
    ahead, back = jax.custom_jvp(forward), jax.custom_jvp(backward)
    back.defjvp(functools.partial(_plain_jvp, pullback_of(plain, count, flags, notes)))

    @ahead.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        outputs = ahead(*primals)
        noted = outputs[len(outputs) - notes :]
        rules = {"plain": plain, "backward": back.__call__, "count": count, "flags": flags}
        found = _TANGENTS.bind(*primals, *noted, *tangents[:count], **rules)
        return outputs, (*found, *map(jax.custom_derivatives.zero_from_primal, noted))

    return lambda *arrays: ahead(*arrays)[: -notes or None]


def _plain_jvp(function: Function, primals: Any, tangents: Any) -> Any:
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _tangents(*arrays: Any, plain: Function, count: int, flags: int, **rules: Any) -> list[Any]:
    varied = _with_flags(plain, arrays[count : count + flags])
    return list(jax.jvp(varied, arrays[:count], arrays[-count:])[1])


def _types(*arrays: Any, plain: Function, count: int, flags: int, **rules: Any) -> list[Any]:
    results = jax.eval_shape(plain, *arrays[: count + flags])
    return [arrays[0].update(shape=y.shape, dtype=y.dtype, weak_type=False) for y in results]


def _transposed(upstream: Any, *arrays: Any, backward: Function, count: int, **rules: Any) -> Any:
    known = arrays[:-count]
    gradients = backward(*known, *map(ad.instantiate_zeros, upstream))
    pairs = zip(gradients, arrays[-count:], strict=True)
    return [None] * len(known) + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


def _mapped(arrays: Any, axes: Any, **rules: Any) -> Any:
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
