"""Finds every place at which a capture would stop, where that itself names only the first."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from isolayer.importers import private
from isolayer.importers.capture import decompositions
from isolayer.importers.operators import name_in_table
from isolayer.importers.problems import (
    ON_VALUES,
    REPLACE_IT,
    Problem,
    authors_frame,
    running_frames,
    untranslated,
)
from isolayer.importers.rehearsal import followed, without_changes
from isolayer.importers.rewrites import WithoutNeedlessBranches

_LEAVES = f"a tensor's values leave PyTorch. Compute with tensors, {REPLACE_IT}"
# A real call runs these where a capture has others.
_ONLY_EAGER = """
    lift_fresh native_batch_norm native_layer_norm mkldnn_rnn_layer bernoulli
    _scaled_dot_product_flash_attention_for_cpu _unsafe_view unsafe_split _linalg_check_errors
"""


class _Survey(private.DispatchMode):
    def __init__(self, kept: Collection[Any], paths: list[str]) -> None:
        super().__init__()
        self._known, self._paths = {*kept, *decompositions(())}, paths
        self.problems: list[Problem] = []

    def add(self, text: str) -> None:
        self.problems.append(Problem(self._paths[-1], authors_frame(running_frames()), text))

    def _is_known(self, op: Any) -> bool:
        name, _, overload = op.__name__.partition(".")
        # A capture has no operator that writes in place.
        pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, op)
        is_eager = name.removesuffix("_") in _ONLY_EAGER.split()
        return is_eager or any(x in self._known or name_in_table(x) for x in (op, pure))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        by_values = any(tag in op.tags for tag in tags)
        if op is torch.ops.aten.index.Tensor:
            by_values = any(x is not None and x.dtype == torch.bool for x in args[1])
        if by_values or not self._is_known(op):
            self.add(ON_VALUES if by_values else untranslated(op))
        return op(*args, **kwargs or {})


class _Exits(WithoutNeedlessBranches):
    """Values also leave PyTorch by ways that take no operator."""

    def __init__(self, found: _Survey) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__):
            self._found.add(_LEAVES)
        return super().__torch_function__(function, types, args, kwargs)


def survey(module: nn.Module, args: Any, kwargs: Any, kept: Collection[Any]) -> list[Problem]:
    """`kept` has the operators that the user translates."""
    with followed(module) as paths:
        found = _Survey(kept, paths)
        with private.as_if_exporting(), found, _Exits(found):
            without_changes(module, args, kwargs)
    return found.problems
