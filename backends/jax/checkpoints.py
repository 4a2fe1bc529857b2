"""`ops.checkpoint`, on `jax.checkpoint`. What the function assigns leaves it as further results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from isolayer.backends.jax.module import Module


def checkpoint(function: Callable[..., Any], owner: object = None) -> Callable[..., Any]:
    """`owner` holds the layers that the function uses, unless that is itself a layer."""

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        layers = _layers_in(function if owner is None else owner, {}).values()
        slots = [(vars(x), name) for x in layers if x._is_scratch for name in x._manifest.slots]
        before = [members[name] for members, name in slots]

        def pure() -> tuple[Any, dict[int, jax.Array]]:
            result, assigned = function(*args, **kwargs), {}
            for at, (members, name) in enumerate(slots):
                if members[name] is not before[at]:
                    assigned[at], members[name] = members[name], before[at]
            return result, assigned

        result, assigned = _in_one_piece(jax.checkpoint(pure))
        for at, array in assigned.items():
            members, name = slots[at]
            members[name] = array
        return result

    return recomputed


def _in_one_piece(function: Callable[[], Any]) -> Any:
    """Its result. On a CPU it runs as a branch that is always taken.

    XLA drops the barrier of a checkpoint there, and would start every second pass before the first
    gradient. A branch of the backward pass has to wait for its cotangents.
    """
    if jax.default_backend() != "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return function()
    always = jax.lax.optimization_barrier(jnp.bool_(True))
    if not isinstance(always, jax.core.Tracer):  # nothing is being compiled
        return function()
    types = jax.eval_shape(function)
    return jax.lax.cond(always, function, lambda: jax.tree.map(jnp.zeros_like, types))


def _layers_in(holder: object, found: dict[int, Module]) -> dict[int, Module]:
    for leaf in jax.tree.leaves(holder, lambda node: isinstance(node, Module)):
        if isinstance(leaf, Module) and id(leaf) not in found:
            found[id(leaf)] = leaf
            _layers_in([*vars(leaf).values()], found)
    return found
