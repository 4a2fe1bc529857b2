"""Runs the module as it is, to learn what no captured graph shows."""

import contextlib
import functools
import inspect
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from isolayer.importers import private
from isolayer.importers.problems import Problem, authors_frame, frame_of, running_frames

_HOOK = (
    "a hook has side effects, or changes gradients, which no spec could repeat. Remove it for the "
    "import, and hook the lowered model."
)
_FUNCTION = (
    "the `backward` of a torch.autograd.Function is not captured, so the spec has the derivative "
    "of its `forward`. For another, give a spec that uses ops.custom_gradient."
)
_CHANCE = "it draws with `random` or NumPy, which would be captured as one outcome. Use torch.rand."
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


@contextlib.contextmanager
def followed(module: nn.Module) -> Iterator[list[str]]:
    """The paths of the modules that are being called, from the outermost."""
    paths = [""]

    def leave(*_: Any) -> None:
        paths.pop()

    with contextlib.ExitStack() as undo:
        for path, each in module.named_modules():
            enter = functools.partial(lambda path, *_: paths.append(path), path)
            undo.enter_context(each.register_forward_pre_hook(enter))
            undo.enter_context(each.register_forward_hook(leave))
        yield paths


def _is_a_librarys(hook: Any) -> bool:
    """Such as those of pruning, and those with which transformers collects results."""
    return str(getattr(hook, "__module__", "")).partition(".")[0] in ("torch", "transformers")


def _within_reach(hook: Any) -> list[object]:
    """What the variables that a hook can change hold, and what that holds in turn."""
    values = [hook, getattr(hook, "__self__", None), *getattr(hook, "args", ())]
    values += getattr(hook, "keywords", {}).values()
    if inspect.isfunction(hook):
        variables = inspect.getclosurevars(hook)
        values += [*variables.nonlocals.values(), *variables.globals.values()]
    for _ in range(2):
        members = (x if inspect.ismodule(x) else getattr(x, "__dict__", x) for x in [*values])
        for each in members:
            values += each.values() if isinstance(each, dict) else []
            values += each if isinstance(each, list | set) else []
    return values


def _pythons_chance() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if isinstance(x, int | float)}


@dataclass
class Rehearsal:
    """`suspects` have Python code that may or may not matter, which verification decides."""

    parameters: Parameters = field(default_factory=dict)  # those of each module's first call
    problems: list[Problem] = field(default_factory=list)
    suspects: list[Problem] = field(default_factory=list)

    def watch(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """One call, in the module's present mode."""
        before = {path: _plain_attributes(each) for path, each in module.named_modules()}
        with contextlib.ExitStack() as undo:
            for path, each in module.named_modules():
                self.problems += [
                    Problem(path, frame_of(x), _HOOK) for x in private.backward_hooks(each)
                ]
                for hooks in private.forward_hooks(each):
                    own = {key: x for key, x in hooks.items() if not _is_a_librarys(x)}
                    hooks.update(
                        {k: functools.partial(self._hook, path, x) for k, x in own.items()}
                    )
                    undo.callback(hooks.update, own)
                undo.enter_context(each.register_forward_pre_hook(self._call, with_kwargs=True))
            with followed(module) as paths, _Watch(self, paths, module.training):
                without_changes(module, args, kwargs)
        for path, each in module.named_modules():
            for name, value in _plain_attributes(each).items():
                if repr(before[path].get(name, value)) != repr(value):
                    text = (
                        f"a call changes {name}, but the spec takes it as fixed. Make it a buffer."
                    )
                    self.suspects.append(Problem(path, frame_of(type(each).forward), text))

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        with contextlib.suppress(TypeError, ValueError):
            given = inspect.signature(module.forward).bind(*args, **kwargs).arguments.items()
            tensors = [(k, x.shape, x.dtype) for k, x in given if isinstance(x, torch.Tensor)]
            self.parameters.setdefault(module, tensors)

    def _hook(self, path: str, hook: Callable[..., Any], *given: Any) -> Any:
        before, result = _within_reach(hook), hook(*given)
        if result is None or [*map(id, before)] != [*map(id, _within_reach(hook))]:
            self.problems.append(Problem(path, frame_of(hook), _HOOK))
        return result


class _Watch(TorchFunctionMode):
    def __init__(self, found: Rehearsal, paths: list[str], training: bool) -> None:
        super().__init__()
        self._found, self._paths, self._training = found, paths, training
        self._chance, self._is_inside = _pythons_chance(), False

    def _here(self, text: str) -> Problem:
        return Problem(self._paths[-1], authors_frame(running_frames()), text, self._training)

    def _check_chance(self) -> None:
        if (now := _pythons_chance()) != self._chance:
            self._found.problems.append(self._here(_CHANCE))
            self._chance = now

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._check_chance()
        was_inside, self._is_inside = self._is_inside, private.is_in_autograd_function()
        if self._is_inside and not was_inside:
            self._found.suspects.append(self._here(_FUNCTION))
        if function is torch.Tensor.register_hook:
            self._found.problems.append(self._here(_HOOK))
        return function(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._check_chance()
