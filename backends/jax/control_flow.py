"""Branches and loops, on those of `jax.lax`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from isolayer.backends.jax.transforms import concatenate, reshape, varying_like
from isolayer.spec.errors import UNBOUNDED_GRADIENT, SpecError
from isolayer.spec.ir.prefixes import Joins, prefixes

_Arrays: TypeAlias = Sequence[jax.Array]
_Step: TypeAlias = Callable[..., _Arrays]
_TURNS_IN_A_BLOCK = 32


def _traced(function: Callable[..., Any], *arguments: jax.Array) -> tuple[_Step, _Arrays]:
    """The function with what it captures as its first argument, and those arrays."""
    closed = jax.make_jaxpr(function)(*arguments)
    jaxpr = closed.jaxpr

    def explicit(captured: _Arrays, *given: jax.Array) -> _Arrays:
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, captured))(*given)

    return explicit, [*map(jnp.asarray, closed.consts)]


def _strongly_typed(arrays: _Arrays) -> _Arrays:
    return [jax.lax.convert_element_type(x, x.dtype) for x in arrays]


def cond(flag: jax.Array, if_true: _Step, if_false: _Step) -> _Arrays:
    if not isinstance(flag, jax.core.Tracer):  # which saves compiling both
        return if_true() if flag else if_false()
    (first, for_first), (second, for_second) = _traced(if_true), _traced(if_false)
    used = flag, *for_first, *for_second  # inside `shard_map`, both must vary between shards alike
    return jax.lax.cond(
        flag,
        lambda: varying_like(first(for_first), *used),
        lambda: varying_like(second(for_second), *used),
    )


def while_loop(
    condition: Callable[..., jax.Array], step: _Step, state: _Arrays, max_steps: int | None = None
) -> _Arrays:
    state = _strongly_typed(state)
    (test, tested), (turn, captured) = _traced(condition, *state), _traced(step, *state)
    start = varying_like([jnp.zeros((), int), *state], *state, *tested, *captured)

    def is_on(tested: _Arrays, carried: _Arrays) -> jax.Array:
        [flag] = test(tested, *carried[1:])
        return flag if max_steps is None else flag & (carried[0] < max_steps)

    def advance(captured: _Arrays, carried: _Arrays) -> _Arrays:
        return varying_like([carried[0] + 1, *turn(captured, *carried[1:])], *carried)

    def loop(run: Callable[..., _Arrays], tested: _Arrays, captured: _Arrays, start: Any) -> Any:
        return run(functools.partial(is_on, tested), functools.partial(advance, captured), start)

    whole = functools.partial(loop, jax.lax.while_loop)
    if max_steps is None:
        refusing = jax.custom_vjp(whole)
        refusing.defvjp(lambda *given: (whole(*given), None), _refuse_gradient)
        return refusing(tested, captured, start)[1:]
    bounded = functools.partial(loop, functools.partial(_bounded, count=max_steps))
    with_rule = jax.custom_jvp(whole)
    with_rule.defjvp(functools.partial(jax.jvp, bounded))
    return with_rule(tested, captured, start)[1:]


def _refuse_gradient(*_: object) -> NoReturn:
    raise SpecError(UNBOUNDED_GRADIENT)


def _bounded(is_on: Callable[..., jax.Array], advance: _Step, start: Any, count: int) -> Any:
    """A while loop of at most `count` turns, which JAX can transpose.

    It skips whole blocks of turns, and keeps only the state at the start of each, so a generous
    bound costs little time or memory.
    """
    if count > _TURNS_IN_A_BLOCK:
        inner = -(-count // _TURNS_IN_A_BLOCK)
        advance = functools.partial(_bounded, is_on, advance, count=inner)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def turn(carried: Any, _: None) -> tuple[Any, None]:
        return jax.lax.cond(is_on(carried), advance, lambda same: same, carried), None

    return jax.lax.scan(turn, start, length=min(count, _TURNS_IN_A_BLOCK))[0]


def scan(step: _Step, carries: _Arrays, sequences: _Arrays, reverse: bool = False) -> _Arrays:
    count = len(carries)

    def turn(carried: _Arrays, rows: _Arrays) -> tuple[_Arrays, _Arrays]:
        results = step(*carried, *rows)
        return list(varying_like(results[:count], *carried)), results[count:]

    # Inside `shard_map`, a carry must differ between shards from the start if it ever will.
    carries = list(varying_like(carries, *carries, *sequences))
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in sequences):  # and so be split
        results = jax.eval_shape(lambda: step(*carries, *(x[0] for x in sequences)))[:count]
        carries = [jax.reshard(x, y.sharding) for x, y in zip(carries, results, strict=True)]
    last, stacked = jax.lax.scan(turn, cast(_Arrays, carries), sequences, reverse=reverse)
    return [*last, *stacked]


def _alternate(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
    at = axis % a.ndim
    return reshape(jnp.stack([a, b], at + 1), (*a.shape[:at], 2 * a.shape[at], *a.shape[at + 1 :]))


def associative_scan(combine: _Step, sequences: _Arrays, axis: int = 0) -> _Arrays:
    return prefixes(combine, sequences, axis, Joins(concatenate, _alternate))
