"""`to_sparse` and `to_masked`: the two forms of a pruned model, each from the other."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from isolayer.backends import state
from isolayer.layers.dense import Dense, MaskedDense
from isolayer.layers.sparse import SparseLinear
from isolayer.spec import Layer, SpecError, freeze
from isolayer.spec.editing import aliases_in, kind_of, replace_all
from isolayer.spec.ir.globs import Only, chosen
from isolayer.spec.ir.streams import STREAM
from isolayer.spec.ir.values import Array, join
from isolayer.spec.structure import array_fields, first_paths, structure_of
from isolayer.spec.tracing.tracer import trace

__all__ = ["to_masked", "to_sparse"]

_Arrays = Mapping[str, Array]
_Kind = TypeVar("_Kind", bound=Layer)


def to_sparse(spec: Layer, model: object, only: Only = None) -> Layer:
    """A spec that holds the model's weights, with a `SparseLinear` for each masked dense layer.

    Those are `MaskedDense`, and `Dense` after `with_masks`. `only` is a path, a glob or a list.

    >>> spec = layers.MaskedDense(4, 5, init.ones)
    >>> to_sparse(spec, prune(lower(spec, "numpy"), 0.9))
    SparseLinear(n_in=4, n_out=5, connections=2, activation=None)
    """

    def sparse(layer: Dense | MaskedDense, arrays: _Arrays) -> Layer:
        ends = np.nonzero(arrays[str(_mask_of(layer))])
        fields: Any = {"values": arrays["weight"][ends], "bias": arrays.get("bias")}
        return SparseLinear(layer.n_in, layer.n_out, ends, layer.activation, **fields)

    found = _layers(spec, model, "to_sparse", (Dense, MaskedDense))
    masked = {path: layer for path, layer in found.items() if _mask_of(layer)}
    picked = _chosen(spec, only, masked, "to_sparse", "masked dense layer")
    return _converted(spec, model, picked, sparse)


def to_masked(spec: Layer, model: object, only: Only = None) -> Layer:
    """A spec that holds the model's weights, with a `MaskedDense` for each `SparseLinear`.

    >>> spec = layers.SparseLinear(2, 2, connections=([0, 0], [1, 1]), values=[3, 4])
    >>> lower(to_masked(spec, lower(spec, "numpy")), "numpy").weight
    array([[0., 7.],
           [0., 0.]])
    """

    def masked(layer: SparseLinear, arrays: _Arrays) -> Layer:
        shape, ends = (layer.n_in, layer.n_out), np.stack([arrays["rows"], arrays["columns"]], 1)
        exists = ((ends >= np.negative(shape)) & (ends < shape)).all(1)
        places, values = (*ends[exists].T,), arrays["values"][exists]
        mask, weight = np.zeros(shape, bool), np.zeros(shape, values.dtype)
        mask[places] = True
        np.add.at(weight, places, values)
        fields: Any = {"weight": weight, "bias": arrays.get("bias")}
        return MaskedDense(*shape, mask, layer.activation, **fields)

    found = _layers(spec, model, "to_masked", (SparseLinear,))
    return _converted(spec, model, _chosen(spec, only, found, "to_masked", "SparseLinear"), masked)


def _mask_of(layer: Layer) -> str | None:
    return structure_of(layer).arrays["weight"].mask


def _layers(spec: object, model: object, function: str, kinds: tuple[type, ...]) -> dict[str, Any]:
    """Not a subclass's, which may compute something else."""
    if not isinstance(spec, Layer) or isinstance(model, Layer):
        raise SpecError(
            f"{function} takes a spec, and then a model that was lowered from it. "
            f"It got {kind_of(spec)} and {kind_of(model)}."
        )
    return {path: layer for layer, path in first_paths(spec).items() if type(layer) in kinds}


def _chosen(
    spec: Layer, only: Only, layers: dict[str, _Kind], function: str, what: str
) -> dict[str, _Kind]:
    """A layer also goes by the paths of its matrix's arrays, so that `prune`'s `only=` fits."""
    if not layers:
        raise SpecError(f"{function} found no {what} in the spec.")
    names = {
        path: [path, *(join(path, name) for name in structure_of(layer).arrays if name != "bias")]
        for path, layer in layers.items()
    }
    paths = chosen(only, names, function, what, aliases_in(first_paths(spec)))
    return {path: layers[path] for path in paths}


def _as_frozen(new: Layer, old: Layer) -> Layer:
    """Each form's matrix stands for the other's."""
    matrix = "values" if isinstance(new, SparseLinear) else "weight"
    frozen = {name if name == "bias" else matrix for name in structure_of(old).tuning.frozen}
    return freeze(new, only=frozen & {*structure_of(new).arrays})


def _converted(
    spec: Layer, model: object, layers: dict[str, _Kind], convert: Callable[[_Kind, _Arrays], Layer]
) -> Layer:
    fields = {path: field for path, field in array_fields(spec).items() if field.saved}
    arrays = state(model)
    for path in (path for path in {*fields, *arrays} if not path.endswith(STREAM)):
        if path not in fields or path not in arrays or fields[path].shape != arrays[path].shape:
            raise SpecError(f"the model and the spec differ at {path}. Give the model's own spec.")
    for path, layer in layers.items():
        if structure_of(layer).tuning.scales:
            raise SpecError(
                f"{path or 'the layer'} has an adapter, which its other form cannot hold. Load "
                "merged_state(model) into a model of the original spec, and convert that."
            )
    changes: dict[str, Any] = {
        path: arrays[path] for path in fields if path.rpartition(".")[0] not in layers
    }
    for path, layer in layers.items():
        own = {name: arrays[join(path, name)] for name in structure_of(layer).arrays}
        changes[path] = _as_frozen(convert(layer, own), layer)
    if "" in changes:
        return changes[""]
    try:
        trace(converted := replace_all(spec, changes))
    except SpecError as error:
        error.add_note("If a layer's weight is read by its parent, leave it out with only=.")
        raise
    return converted
