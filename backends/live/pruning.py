"""`prune` and `regrow`. They change only values, so nothing that was compiled goes stale."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from isolayer.backends.checkpoints.loader import load
from isolayer.backends.runtime.models import Inventory, inventory, mask_path, read
from isolayer.backends.runtime.storage import storage_of
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.globs import Only, chosen, listed
from isolayer.spec.ir.values import Array, as_numpy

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
    only: Only = None,
) -> _Model:
    """The model with its smallest masked weights removed, until this share of them is gone.

    The share holds for each mask, or with `scope="global"` for all together. With `group=4` it
    holds for each run of 4 inputs of an output, so 0.5 gives 2:4. `block=(rows, columns)` removes
    whole blocks. `only` names the layers or weights to change, by paths or globs. Use the result:
    on JAX it is a new model, and elsewhere the same one.

    >>> model = prune(lower(layers.MaskedDense(4, 4, init.ones), "numpy"), 0.75)
    >>> int(model.mask.sum())
    4
    """

    def magnitudes(masked: _Masked) -> Array:
        first, *others = (np.abs(_widened(x)) for x in masked.weights.values())
        total = sum(others, first.astype(float)) if others else first
        return np.where(np.isnan(total), np.inf, total)

    pattern = _checked("prune", _Pattern(sparsity, scope, group, block))
    members = _masked("prune", model, inventory(model), only)
    return _changed(model, members, pattern, magnitudes, grows=False)


def regrow(
    model: _Model,
    sparsity: float,
    *,
    scope: Scope = "layer",
    group: int | None = None,
    block: tuple[int, int] | None = None,
    only: Only = None,
    seed: int = 0,
    scores: Mapping[str, Any] | None = None,
) -> _Model:
    """The model with connections added, until only this share of them is missing.

    They start at 0, so no output changes. They are random, or with `scores`, which has an array
    for each weight's path, those that score highest. The other arguments are those of `prune`.

    >>> model = regrow(lower(layers.MaskedDense(2, 2, init.zeros), "numpy"), 0.75)
    >>> int(model.mask.sum())
    1
    >>> model = lower(layers.MaskedDense(2, 2, init.zeros), "numpy")
    >>> regrow(model, 0.5, scores={"weight": [[1, 4], [3, 2]]}).mask.tolist()
    [[False, True], [True, False]]
    """

    def chances(masked: _Masked) -> Array:
        # The mask is part of the seed, so that each round of a training run draws anew.
        entropy = [seed, zlib.crc32(masked.path.encode()), zlib.crc32(masked.mask.tobytes())]
        bits = np.random.PCG64(entropy).random_raw(masked.mask.size)
        return bits.reshape(masked.mask.shape).astype(float)

    pattern = _checked("regrow", _Pattern(sparsity, scope, group, block))
    if not _is_count(seed, least=0):
        raise SpecError(f"regrow got seed={seed!r}. Give a whole number from 0 up.")
    found = inventory(model)
    members = _masked("regrow", model, found, only)
    if scores is None:
        return _changed(model, members, pattern, chances, grows=True)
    given = _scores_by_mask(scores, found, members)
    return _changed(model, members, pattern, lambda masked: given[masked.path], grows=True)


def _widened(x: Array) -> Array:
    return x if x.dtype in (np.float32, np.float64) else x.astype(float)


def _scores_by_mask(scores: object, found: Inventory, members: list[_Masked]) -> dict[str, Array]:
    """Those of weights that share a mask add up."""
    if not isinstance(scores, Mapping):
        raise SpecError(
            f"regrow got scores= of type {type(scores).__name__}. Give a dict from each weight's "
            'path to an array, as in scores={"layers.0.weight": abs(gradient)}.'
        )
    sharing = _weights_by_mask(found)
    mask_of = {path: mask for mask, weights in sharing.items() for path in (*weights, mask)}
    totals: dict[str, Array] = {}
    for path, value in scores.items():
        mask = mask_of.get(found.first_path(path)) if isinstance(path, str) else None
        if mask is None:
            known = listed(each for weights in sharing.values() for each in weights)
            raise SpecError(f"regrow got scores for {path!r}, which is no masked weight. {known}")
        array = _checked_scores(path, value, tuple(found.places[mask].array.shape))
        totals[mask] = totals[mask] + array if mask in totals else array
    for masked in members:
        if masked.path not in totals:
            raise SpecError(
                f"regrow got no scores for {next(iter(masked.weights))}. Give them, or leave that "
                "weight out with only=."
            )
    return totals


def _checked_scores(path: str, value: object, shape: tuple[int, ...]) -> Array:
    try:
        array = _widened(as_numpy(value))
    except Exception as error:  # each framework has its own
        problem = f"are no array of numbers ({error}). Give a dense array, outside compiled code"
    else:
        if array.shape != shape:
            problem = f"have shape {show(array.shape)}. Give them the weight's, {show(shape)}"
        elif np.isnan(array).any():
            problem = "hold NaN, which has no rank. Skip this round, or replace it with a number"
        else:
            return array
    raise SpecError(f"regrow: the scores for {path} {problem}.")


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


def _weights_by_mask(found: Inventory) -> dict[str, list[str]]:
    sharing = defaultdict(list)
    for path, place in found.places.items():
        if place.slot.mask:
            sharing[mask_path(path, place)].append(path)
    return dict(sharing)


def _masked(function: str, model: object, found: Inventory, only: Only) -> list[_Masked]:
    sharing = _weights_by_mask(found)
    if not sharing:
        raise SpecError(
            f"{function} found no masked weight in {type(model).__name__}. Use MaskedDense(n_in, "
            "n_out, init.ones), or give any spec masks with with_masks(spec) before you lower it."
        )
    paths = {mask: [*weights, mask] for mask, weights in sharing.items()}

    def values(path: str) -> Array:
        if obstacle := storage_of(model).obstacle(found.places[path], writing=True):
            raise SpecError(f"{function} cannot change {path}, which {obstacle}")
        return read(found.places[path])

    return [
        _Masked(mask, values(mask), {path: values(path) for path in sharing[mask]})
        for mask in chosen(only, paths, function, "masked weight", found.aliases)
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
        _ranks(_units(masked, score(masked), pattern), is_there, grows)
        for masked, is_there in zip(members, present, strict=True)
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


def _ranks(scores: Array, is_there: Array, grows: bool) -> Array:
    """What is there stays if it grows, even beside an infinite score, and otherwise stays away."""
    if grows:
        return np.where(is_there, np.inf, np.nan_to_num(scores))
    return np.where(is_there, scores, -np.inf)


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
    count = ranks.shape[-1] - dropped
    if not (count and dropped):
        return np.full(ranks.shape, bool(count))
    if ranks.ndim > 1:
        kept = np.zeros(ranks.shape, bool)
        np.put_along_axis(kept, np.argsort(-ranks, stable=True)[..., :count], True, -1)
        return kept
    # A selection is slow among many equal entries, so those at either end are set aside.
    inner = ranks[np.isfinite(ranks)]
    at = dropped - np.count_nonzero(ranks == -np.inf)
    least = -np.inf if at < 0 else np.inf if at >= len(inner) else np.partition(inner, at)[at]
    kept = ranks > least
    kept[np.flatnonzero(ranks == least)[: count - np.count_nonzero(kept)]] = True
    return kept
