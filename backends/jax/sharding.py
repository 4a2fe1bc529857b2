"""Runs a kernel on each shard of a batch. XLA cannot split a custom call, and would gather it."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec


def on_each_shard(run: Callable[..., Any], arrays: Sequence[jax.Array], by_row: int) -> Any:
    """The first `by_row` arrays, and every result, have the batch as their first axis."""
    x, meshes = arrays[0], (jax.typeof(each).sharding.mesh for each in arrays)
    mesh = next((each for each in meshes if not each.empty), jax.sharding.get_abstract_mesh())
    kinds = dict(zip(mesh.axis_names, mesh.axis_types or (), strict=True))
    free = [name for name, kind in kinds.items() if kind != AxisType.Manual]
    if not free or math.prod(mesh.shape[name] for name in free) == 1:
        return run(*_varying_alike(arrays))
    has_batch = x.ndim > 0 and max(each.ndim for each in arrays[:by_row]) > 1
    axes = _batch_axes(x, mesh, free, kinds) if has_batch else None
    specs = tuple(
        PartitionSpec(axes) if axes and at < by_row else PartitionSpec()
        for at in range(len(arrays))
    )
    if any(kinds[name] == AxisType.Explicit for name in free):
        arrays = [
            jax.reshard(each, jax.NamedSharding(mesh, spec))
            for each, spec in zip(arrays, specs, strict=True)
        ]
    options: dict[str, Any] = {"in_specs": specs, "out_specs": specs[0], "axis_names": {*free}}
    return jax.shard_map(run, mesh=mesh, check_vma=False, **options)(*arrays)


def _batch_axes(x: jax.Array, mesh: Any, free: list[str], kinds: dict[str, AxisType]) -> Any:
    if any(kinds[name] == AxisType.Explicit for name in free):
        return jax.typeof(x).sharding.spec[0]
    # The type does not say how XLA will split it, so this takes as many axes as divide the batch.
    counts = itertools.accumulate((mesh.shape[name] for name in free), operator.mul)
    return tuple(name for name, count in zip(free, counts, strict=True) if len(x) % count == 0)


def varying_like(results: Sequence[jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, marks the results as differing between shards wherever an array does."""
    axes = {name for x in arrays for name in jax.typeof(x).mat.varying}
    missing = (tuple(sorted(axes - jax.typeof(y).mat.varying)) for y in results)
    pairs = zip(results, missing, strict=True)
    return tuple(jax.lax.pcast(y, names, to="varying") if names else y for y, names in pairs)


def _varying_alike(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The transpose of this cast sums a replicated weight's gradient over the shards."""
    return varying_like(arrays, *arrays)
