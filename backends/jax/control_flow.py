"""Loops, and functions with their own gradient."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax

from isolayer.backends.jax.sharding import varying_like

_Arrays = Sequence[jax.Array]


def scan(
    step: Callable[..., _Arrays], carries: _Arrays, sequences: _Arrays, reverse: bool = False
) -> _Arrays:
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


def with_gradient(
    function: Callable[..., jax.Array], gradient: Callable[..., _Arrays], *operands: jax.Array
) -> jax.Array:
    """`gradient(upstream, result, *operands)` gives those of the first operands."""
    with_rule = jax.custom_vjp(function)

    def forward(*given: jax.Array) -> tuple[jax.Array, _Arrays]:
        result = with_rule(*given)  # so that a second derivative follows the rule too
        return result, (result, *given)

    def backward(saved: _Arrays, upstream: jax.Array) -> tuple[Any, ...]:
        gradients = gradient(upstream, *saved)
        return *gradients, *[None] * (len(operands) - len(gradients))

    with_rule.defvjp(forward, backward)
    return with_rule(*varying_like(operands, *operands))
