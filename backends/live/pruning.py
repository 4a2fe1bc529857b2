"""`prune` and `regrow`. They change only values, so nothing that was compiled goes stale."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from isolayer.backends.checkpoints.loader import load
from isolayer.backends.runtime.models import inventory, read
from isolayer.backends.runtime.storage import storage_of
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array, join

_Model = TypeVar("_Model")
Scope: TypeAlias = Literal["layer", "global"]


class _Masked(NamedTuple):
    path: str
    mask: Array
    weights: dict[str, Array]  # several may share a mask


class _Pattern(NamedTuple):
    sparsity: float
    scope: Scope
    group: int | None
    block: tuple[int, int] | None


def prune(
    model: _Model,
    sparsity: float,
    *,
    scope: Scope = "layer",
    group: int | None = None,
    block: tuple[int, int] | None = None,
    only: str | Iterable[str] | None = None,
) -> _Model:
    """The model with its smallest masked weights removed, until this share of them is gone.

    The share holds for each mask, or with `scope="global"` for all together. With `group=4` it
    holds for each run of 4 inputs of an output, so 0.5 gives 2:4. `block=(rows, columns)` removes
    whole blocks. `only` names the layers or weights to change. Use the result: on JAX it is a new
    model, and elsewhere the same one.

    >>> model = prune(lower(layers.MaskedDense(4, 4, init.ones), "numpy"), 0.75)
    >>> int(model.mask.sum())
    4
    """

    def magnitudes(masked: _Masked) -> Array:
        total = np.sum([np.abs(x.astype(float)) for x in masked.weights.values()], axis=0)
        return np.where(np.isnan(total), np.inf, total)

    pattern = _checked("prune", _Pattern(sparsity, scope, group, block))
    return _changed(model, _masked("prune", model, only), pattern, magnitudes, grows=False)


def regrow(
    model: _Model,
    sparsity: float,
    *,
    scope: Scope = "layer",
    group: int | None = None,
    block: tuple[int, int] | None = None,
    only: str | Iterable[str] | None = None,
    seed: int = 0,
) -> _Model:
    """The model with random connections added, until only this share of them is missing.

    They start at 0, so no output changes. The other arguments are those of `prune`.

    >>> model = regrow(lower(layers.MaskedDense(4, 4, init.zeros), "numpy"), 0.5)
    >>> int(model.mask.sum())
    8
    """

    def chances(masked: _Masked) -> Array:
        # The mask is part of the seed, so that each round of a training run draws anew.
        entropy = [seed, zlib.crc32(masked.path.encode()), zlib.crc32(masked.mask.tobytes())]
        bits = np.random.PCG64(entropy).random_raw(masked.mask.size)
        return bits.reshape(masked.mask.shape).astype(float)

    pattern = _checked("regrow", _Pattern(sparsity, scope, group, block))
    if not _is_count(seed, least=0):
        raise SpecError(f"regrow got seed={seed!r}. Give a whole number from 0 up.")
    return _changed(model, _masked("regrow", model, only), pattern, chances, grows=True)


def _is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _as_meant(scalar: Any) -> float:
    """A schedule may give any framework's scalar, and float32's 0.99 is above 99 in 100."""
    value = float(scalar)
    is_narrow = 0 < value < 1 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_narrow else value


def _checked(function: str, pattern: _Pattern) -> _Pattern:
    sparsity, scope, group, block = pattern
    share = _as_meant(sparsity) if getattr(sparsity, "shape", None) == () else sparsity
    is_block = isinstance(block, tuple | list) and len(block) == 2 and all(map(_is_count, block))
    if not isinstance(share, Real) or isinstance(share, bool) or not 0 <= share <= 1:
        problem = f"sparsity={sparsity!r}. Give the share of weights to be without, from 0 to 1"
    elif scope not in ("layer", "global"):
        problem = f'scope={scope!r}. Use "layer" or "global"'
    elif group is not None and not _is_count(group):
        problem = f"group={group!r}. Give the M of N:M, as in group=4 with the sparsity 0.5"
    elif block is not None and not is_block:
        problem = f"block={block!r}. Give its rows and columns, as in block=(16, 16)"
    elif group and (block or scope == "global"):
        problem = (
            "group= beside block= or a global scope. Each group has the same share, so drop one"
        )
    else:
        return pattern._replace(sparsity=share)
    raise SpecError(f"{function} got {problem}.")


def _masked(function: str, model: object, only: str | Iterable[str] | None) -> list[_Masked]:
    found, sharing = inventory(model).places, defaultdict(list)
    for path, place in found.items():
        if place.slot.mask:
            sharing[join(path.rpartition(".")[0], place.slot.mask)].append(path)
    if not sharing:
        raise SpecError(
            f"{function} found no masked weight in {type(model).__name__}. Use MaskedDense(n_in, "
            'n_out, init.ones), or declare a weight as trainable(shape, mask="mask").'
        )
    only = "" if only is None else only
    names = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
    if not all(isinstance(name, str) for name in names):
        raise SpecError(f'{function} takes paths for only=, as in only="layers.0", or a list.')
    chosen: dict[str, list[str]] = {}
    for name in names:
        named = {
            mask: weights
            for mask, weights in sharing.items()
            if not name or any(f"{path}.".startswith(f"{name}.") for path in (mask, *weights))
        }
        if not named:
            known = ", ".join(path for weights in sharing.values() for path in weights)
            raise SpecError(f"{function} found no masked weight at {name!r}. There are: {known}.")
        chosen |= named

    def values(path: str) -> Array:
        if obstacle := storage_of(model).obstacle(found[path], writing=True):
            raise SpecError(f"{function} cannot change {path}, which {obstacle}")
        return read(found[path])

    return [
        _Masked(mask, values(mask), {path: values(path) for path in weights})
        for mask, weights in sharing.items()
        if mask in chosen
    ]


def _changed(
    model: _Model,
    members: list[_Masked],
    pattern: _Pattern,
    score: Callable[[_Masked], Array],
    grows: bool,
) -> _Model:
    """Keeps the units, which are entries or blocks, that are present and score highest."""
    present = [_units(masked, masked.mask, pattern) > 0 for masked in members]
    ranks = [
        np.where(is_there, np.inf, scores) if grows else np.where(is_there, scores, -np.inf)
        for masked, is_there in zip(members, present, strict=True)
        for scores in [_units(masked, score(masked), pattern)]
    ]
    if pattern.scope == "global" and members:
        together = _best(np.concatenate([each.ravel() for each in ranks]), pattern.sparsity)
        kept = np.split(together, np.cumsum([each.size for each in ranks])[:-1])
    else:
        kept = [_best_of(m, each, pattern) for m, each in zip(members, ranks, strict=True)]
    arrays = {}
    for masked, is_there, is_kept in zip(members, present, kept, strict=True):
        flips = (is_kept.reshape(is_there.shape) == grows) & (is_there != grows)
        mask = arrays[masked.path] = np.where(_entries(masked, flips, pattern), grows, masked.mask)
        arrays |= {path: np.where(mask, x, np.zeros_like(x)) for path, x in masked.weights.items()}
    return load(model, arrays, strict=False)


def _units(masked: _Masked, values: Array, pattern: _Pattern) -> Array:
    """The mean of each block. Those at the edges may be smaller."""
    if pattern.block is None:
        return values
    if values.ndim < 2:
        raise SpecError(f"{masked.path} has no rows and columns. Leave it out with only=.")
    for axis, size in zip((-2, -1), pattern.block, strict=True):
        starts = np.arange(0, values.shape[axis], size)
        counts = np.diff([*starts, values.shape[axis]]).reshape(-1, *[1] * (-1 - axis))
        values = np.add.reduceat(values, starts, axis, float) / counts
    return values


def _entries(masked: _Masked, units: Array, pattern: _Pattern) -> Array:
    if pattern.block is None:
        return units
    rows, columns = masked.mask.shape[-2:]
    return units.repeat(pattern.block[0], -2).repeat(pattern.block[1], -1)[..., :rows, :columns]


def _best_of(masked: _Masked, ranks: Array, pattern: _Pattern) -> Array:
    if pattern.group is None:
        return _best(ranks.ravel(), pattern.sparsity)
    axis = -2 if ranks.ndim > 1 else -1
    if not ranks.ndim or ranks.shape[axis] % pattern.group:
        raise SpecError(
            f"the inputs of {masked.path}, of shape {show(ranks.shape)}, do not divide into groups "
            f"of {pattern.group}. Choose another group, or leave it out with only=."
        )
    by_output = np.moveaxis(ranks, axis, -1)
    kept = _best(by_output.reshape(-1, pattern.group), pattern.sparsity)
    return np.moveaxis(kept.reshape(by_output.shape), -1, axis)


def _best(ranks: Array, sparsity: float) -> Array:
    """Flags the highest of each row, and the first of a tie. At least the share is left out."""
    dropped = math.ceil(Fraction(sparsity).limit_denominator(10**6) * ranks.shape[-1])
    kept = np.zeros(ranks.shape, bool)
    order = np.argsort(-ranks, stable=True)
    np.put_along_axis(kept, order[..., : ranks.shape[-1] - dropped], True, -1)
    return kept
