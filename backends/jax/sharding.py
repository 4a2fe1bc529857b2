"""Arrays that are split over a mesh: kernels on each shard, and ops on explicit axes."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec


def on_each_shard(run: Callable[..., Any], arrays: Sequence[jax.Array], by_row: int) -> Any:
    """Runs a kernel. XLA cannot split a custom call, and would gather the batch.

    The first `by_row` arrays, and every result, have the batch as their first axis.
    """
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
