"""What users have put into a PyTorch model: whatever else its `state_dict` would hold."""

from collections.abc import Iterator
from typing import Any

import torch

from isolayer.backends.runtime.additions import Added, Additions, searched
from isolayer.backends.torch import private


def additions(module: Any) -> Additions:
    if "_manifest" not in vars(module):  # a wrapper that passes for it, as `torch.compile` makes
        inner = (x for x in module.children() if getattr(x, "_manifest", None) is module._manifest)
        return additions(next(inner))
    # PyTorch's pruning and weight norms compute a field from others, and that field is what counts.
    stored = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    slots = module._manifest.slots.items()
    computed = [name for name, slot in slots if slot.role == "trainable" and name not in stored]
    sources = (*(f"{name}_" for name in computed), "parametrizations")

    def members(node: Any) -> Iterator[tuple[str, Any]]:
        for name, entry in private.own_state(node).items():
            if not (node is module and name.startswith(sources)):
                yield name, Added(module._manifest, entry, isinstance(entry, torch.nn.Parameter))
        for name, child in private.children(node).items():
            if child is not None and not (node is module and name in sources):
                yield name, child

    return searched(module, members)
