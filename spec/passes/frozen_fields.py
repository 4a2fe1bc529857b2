"""Finds the buffers that `freeze` has fixed, which a checkpoint of what was trained leaves out."""

from typing import Any

from isolayer.spec.ir.graph import Program
from isolayer.spec.layer import Layer
from isolayer.spec.passes.queries import stores_of
from isolayer.spec.structure import evaluating_layers, structure_of


def find_frozen_fields(program: Program) -> None:
    """Frozen weights, their masks, and the buffers of layers that never train."""
    evaluating = evaluating_layers(program.root)
    for layer in program.paths:
        structure = structure_of(layer)
        frozen, arrays = structure.tuning.frozen, structure.arrays
        masks = {x.mask for name, x in arrays.items() if name in frozen}
        masks -= {x.mask for x in arrays.values() if x.role == "trainable"}
        names = (name for name in arrays if layer in evaluating or name in frozen or name in masks)
        program.frozen.update((layer, name) for name in names)
    if program.frozen:
        program.frozen -= {(layer, store.field) for layer, store in stores_of(program)}


def slot_options(program: Program, layer: Layer, name: str) -> dict[str, Any]:
    """What a model's constructor says of a field, beside its shape, start and dtype."""
    structure = structure_of(layer)
    options = {
        "mask": structure.arrays[name].mask,
        "frozen": (layer, name) in program.frozen,
        "adapter_scale": structure.tuning.scales.get(name),
    }
    return {key: value for key, value in options.items() if value}
