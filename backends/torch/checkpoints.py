"""`ops.checkpoint`, on PyTorch's own, which repeats native draws but knows nothing of buffers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.checkpoint import checkpoint as pytorch_checkpoint

from isolayer.backends.runtime.replays import Replay, current_replay
from isolayer.backends.torch import private
from isolayer.backends.torch.arrays import is_sharded
from isolayer.backends.torch.transforms import BUFFER_COPY, is_exporting

_Held = list[tuple[dict[str, Any], str, Any]]  # a module's table, a name, and what it held


def checkpoint(function: Callable[..., Any], owner: Any = None) -> Callable[..., Any]:
    """`owner` holds the layers that the function uses, unless that is itself a layer."""
    owner = function if owner is None else owner

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        is_traced = is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        # `torch.func` refuses the hooks on saved tensors that a checkpoint is made of.
        if is_traced or private.is_transforming() or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        run = _compiled if torch.compiler.is_compiling() else _eager
        return run(function, owner, args, kwargs)

    return recomputed


def _modules_of(owner: Any) -> list[Any]:
    return [*owner.modules()] if isinstance(owner, torch.nn.Module) else []


def _keeping_buffer_copies() -> Any:
    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_copy = op is BUFFER_COPY
        return CheckpointPolicy.MUST_SAVE if is_copy else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _compiled(function: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
    """The compiler leaves assignments out of the backward pass, and must not repeat a read."""

    def run() -> Any:
        return function(*args, **kwargs)

    if any(map(_may_assign, _modules_of(owner))):  # since PyTorch logs a warning for any policy
        return pytorch_checkpoint(run, use_reentrant=False, context_fn=_keeping_buffer_copies)
    return pytorch_checkpoint(run, use_reentrant=False)


def _may_assign(module: Any) -> bool:
    slots = module._manifest.slots.values() if hasattr(module, "_manifest") else ()
    return any(slot.role in ("buffer", "stream") and not slot.is_frozen for slot in slots)


def _eager(function: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
    first, modules = Replay(current_replay()), _modules_of(owner)
    held, has_run = _held_by(modules), False
    # As arguments of PyTorch's, which a checkpoint around this one frees too.
    tensors, with_tensors = private.tensors_apart((args, kwargs))
    count = len(tensors)

    def run(*given: torch.Tensor) -> Any:
        nonlocal has_run
        positional, named = with_tensors(given[:count])
        is_repeat, has_run = has_run, True
        replay = Replay(None, first) if is_repeat else first
        with replay.entered(), _holding([*held, *_copied_buffers(modules)] if is_repeat else []):
            return function(*positional, **named)

    # PyTorch repeats the draws only on the devices of its arguments.
    placement = [owner._placement] if hasattr(owner, "_placement") else []
    return pytorch_checkpoint(run, *tensors, *placement, use_reentrant=False)


def _held_by(modules: list[Any]) -> _Held:
    """`functional_call` takes its tensors back before the backward pass, and a mode may change."""
    tables = (table for module in modules for table in private.tensor_tables(module))
    modes = [(vars(module), "training", module.training) for module in modules]
    return [*modes, *((table, name, x) for table in tables for name, x in table.items())]


def _copied_buffers(modules: list[Any]) -> _Held:
    """For PyTorch's own modules among the children, which would assign theirs again."""
    tables = (private.tensor_tables(x)[1] for x in modules if not hasattr(x, "_manifest"))
    return [(t, name, x.clone()) for t in tables for name, x in t.items() if x is not None]


def _is_resharded(old: Any, new: Any) -> bool:
    """FSDP swaps a parameter and its shard by itself."""
    are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return are_tensors and (old.shape != new.shape or is_sharded(old) != is_sharded(new))


@contextmanager
def _holding(held: _Held) -> Iterator[None]:
    replaced = []
    for table, name, old in held:
        if (new := table.get(name, old)) is not old and not _is_resharded(old, new):
            replaced.append((table, name, new))
            table[name] = old
    try:
        yield
    finally:
        for table, name, new in reversed(replaced):
            table[name] = new
