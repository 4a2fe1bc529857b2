"""Runs a kernel on each shard of a batch. XLA cannot split a custom call, and would gather it."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec


def on_each_shard(run: Callable[..., Any], arrays: Sequence[jax.Array], by_row: int) -> Any:
    """The first `by_row` arrays, and every result, have the batch as their first axis."""
    x, meshes = arrays[0], (jax.typeof(each).sharding.mesh for each in arrays)
    mesh = next((each for each in meshes if not each.empty), jax.sharding.get_abstract_mesh())
    # A `shard_map` inside the user's own could not be differentiated, even over other axes.
    if mesh.manual_axes or mesh.size <= 1:
        return run(*_varying_alike(arrays))
    has_batch = x.ndim > 0 and max(each.ndim for each in arrays[:by_row]) > 1
    axes = _batch_axes(x, mesh) if has_batch else None
    specs = tuple(
        PartitionSpec(axes) if axes and at < by_row else PartitionSpec()
        for at in range(len(arrays))
    )
    if mesh.explicit_axes:
        arrays = [
            jax.reshard(each, jax.NamedSharding(mesh, spec))
            for each, spec in zip(arrays, specs, strict=True)
        ]
    by_shard = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return by_shard(*arrays)


def _batch_axes(x: jax.Array, mesh: Any) -> Any:
    if mesh.explicit_axes:
        return jax.typeof(x).sharding.spec[0]
    # The type does not say how XLA will split it, so this takes as many axes as divide the batch.
    counts = zip(mesh.axis_names, itertools.accumulate(mesh.axis_sizes, operator.mul), strict=True)
    return tuple(name for name, count in counts if len(x) % count == 0)


def varying_like(results: Sequence[jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, marks the results as differing between shards wherever an array does."""
    axes = {name for x in arrays for name in jax.typeof(x).mat.varying}
    missing = (tuple(sorted(axes - jax.typeof(y).mat.varying)) for y in results)
    pairs = zip(results, missing, strict=True)
    return tuple(jax.lax.pcast(y, names, to="varying") if names else y for y, names in pairs)


def _varying_alike(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The transpose of this cast sums a replicated weight's gradient over the shards."""
    return varying_like(arrays, *arrays)
