"""`move`, `cast` and `trainable_filter`: what is done to all of a model's arrays."""

from typing import Any, TypeVar

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.models import runtime_of
from isolayer.backends.runtime.setup import float_name
from isolayer.backends.runtime.storage import storage_of

_Model = TypeVar("_Model")


def move(model: _Model, device: object) -> _Model:
    """The model with all its arrays on a device, named as its framework names devices.

    Use the result: on JAX it is a new model, and elsewhere the same one.

    >>> model = move(lower(layers.Dense(3, 2), "torch"), "meta")
    >>> model.weight.device
    device(type='meta')
    """
    return runtime_of(model).move(model, device)


def cast(model: _Model, dtype: object) -> _Model:
    """The model in another float. Bools, integers and fields that name their dtype keep theirs.

    Use the result: on JAX it is a new model, and elsewhere the same one.

    >>> model = cast(lower(layers.MaskedDense(3, 2, init.ones), "torch"), "bfloat16")
    >>> model.weight.dtype, model.mask.dtype
    (torch.bfloat16, torch.bool)
    """
    return storage_of(model).cast(model, float_name(dtype))


def trainable_filter(tree: Any) -> Any:
    """For `equinox.partition`: a pytree of bools, of any pytree that holds JAX models.

    Inside a model it is true for the trainables, and elsewhere for every float array.

    >>> from isolayer.backends import trainable_filter
    >>> flags = trainable_filter(lower(layers.MaskedDense(3, 2, init.ones), "jax"))
    >>> flags.weight, flags.mask
    (True, False)
    """
    return find_backend("jax").runtime.trainable_filter(tree)
