"""Runs the module as it is, to learn what no captured graph shows."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from isolayer.importers import private
from isolayer.importers.problems import ON_VALUES, Frame, Problem, authors_frame, untranslated

_HOOK = (
    "a hook has side effects, or changes gradients, which no spec could repeat. Remove it for the "
    "import, and hook the lowered model."
)
Parameters = dict[nn.Module, list[tuple[str, torch.Size, torch.dtype]]]


@contextlib.contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Afterwards the modes, and PyTorch's generator, are as they were."""
    modes = {each: each.training for each in module.modules()}
    try:
        with torch.random.fork_rng([]):
            module.train(training)
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def without_changes(module: nn.Module, args: Any, kwargs: Any) -> Any:
    buffers = {path: x.clone() for path, x in module.named_buffers()}
    with torch.no_grad():
        return torch.func.functional_call(module, buffers, args, kwargs)


def _frame_of(function: Any) -> Frame | None:
    code = getattr(function, "__code__", None)
    return Frame(code.co_filename, code.co_firstlineno) if code else None


def _is_a_librarys(hook: Any) -> bool:
    """Such as those of pruning, and those with which transformers collects results."""
    return str(getattr(hook, "__module__", "")).partition(".")[0] in ("torch", "transformers")


def rehearse(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Parameters, list[Problem]]:
    """The result; the tensors that each module was first called with; and the hooks to refuse."""
    parameters: Parameters = {}
    problems: list[Problem] = []

    def note_call(each: nn.Module, args: Any, kwargs: Any) -> None:
        with contextlib.suppress(TypeError, ValueError):
            given = inspect.signature(each.forward).bind(*args, **kwargs).arguments.items()
            tensors = [(k, x.shape, x.dtype) for k, x in given if isinstance(x, torch.Tensor)]
            parameters.setdefault(each, tensors)

    def watched(path: str, hook: Callable[..., Any], *given: Any) -> Any:
        if (result := hook(*given)) is None:
            problems.append(Problem(path, _frame_of(hook), _HOOK))
        return result

    with contextlib.ExitStack() as undo:
        for path, each in module.named_modules():
            problems += [Problem(path, _frame_of(x), _HOOK) for x in private.backward_hooks(each)]
            for hooks in private.forward_hooks(each):
                own = {key: hook for key, hook in hooks.items() if not _is_a_librarys(hook)}
                hooks.update({k: functools.partial(watched, path, x) for k, x in own.items()})
                undo.callback(hooks.update, own)
            undo.enter_context(each.register_forward_pre_hook(note_call, with_kwargs=True))
        return without_changes(module, args, kwargs), parameters, problems


class _Survey(private.DispatchMode):
    def __init__(self, is_known: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_known = is_known
        self.paths, self.problems = [""], list[Problem]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        by_values = any(tag in op.tags for tag in tags)
        if op is torch.ops.aten.index.Tensor:
            by_values = any(x is not None and x.dtype == torch.bool for x in args[1])
        if by_values or not self._is_known(op):
            frames = [Frame(x.filename, x.lineno or 0) for x in traceback.extract_stack()]
            text = ON_VALUES if by_values else untranslated(op)
            self.problems.append(Problem(self.paths[-1], authors_frame(frames), text))
        return op(*args, **kwargs or {})


def survey(
    module: nn.Module, args: Any, kwargs: Any, is_known: Callable[[Any], bool]
) -> list[Problem]:
    """Every place at which a capture would stop, where that itself names only the first."""
    found = _Survey(is_known)

    def leave(*_: Any) -> None:
        found.paths.pop()

    with contextlib.ExitStack() as undo:
        for path, each in module.named_modules():
            enter = functools.partial(lambda path, *_: found.paths.append(path), path)
            undo.enter_context(each.register_forward_pre_hook(enter))
            undo.enter_context(each.register_forward_hook(leave))
        with private.as_if_exporting(), found:
            without_changes(module, args, kwargs)
    return found.problems
