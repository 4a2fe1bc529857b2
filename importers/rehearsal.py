"""Runs the module as it is, to learn what no captured graph shows."""

import contextlib
import functools
import inspect
import pickle
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from isolayer.importers import private
from isolayer.importers.examples import tensors_in
from isolayer.importers.problems import Problem, authors_frame, frame_of, running_frames
from isolayer.importers.state import numbers_in, on_copies

_HOOK = (
    "a hook has side effects, or changes gradients, which no spec could repeat. Remove it for the "
    "import, and hook the lowered model."
)
_FUNCTION = (
    "the `backward` of a torch.autograd.Function is not captured, so the spec has the derivative "
    "of its `forward`. For another, give a spec that uses ops.custom_gradient."
)
_UNREGISTERED = (
    "a parameter is not in `state_dict`, so it has become a constant. To train it, keep it in an "
    "nn.ModuleList or nn.ParameterList."
)
_PARAMETER = (
    "a call changes the parameter {}. Move that to the training step; or if it happens only once, "
    "import the module after that."
)
_WIDE = (
    "its integers may pass 2**31, at which JAX's wrap around. There, turn on jax_enable_x64, or "
    "keep the inputs small."
)
_SEED = "it seeds PyTorch, or has a generator of its own. Draw without, and seed the model."
_LARGE_FACTOR, _ODD_SEED = 2**12, 0x15014E4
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
    with on_copies(module), torch.no_grad():
        return module(*args, **kwargs)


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


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, and those that are only attributes."""
    own = {**vars(module), **private.parameters_of(module)}
    return {name: x for name, x in own.items() if isinstance(x, torch.Tensor)}


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | b.isnan()).all()))


@dataclass
class Rehearsal:
    """`suspects` have Python code that may or may not matter, which verification decides."""

    parameters: Parameters = field(default_factory=dict)  # those of each module's first call
    problems: list[Problem] = field(default_factory=list)
    suspects: list[Problem] = field(default_factory=list)
    changes: dict[tuple[nn.Module, str], Problem] = field(default_factory=dict)  # of attributes
    # Those that replace a buffer, or whose buffers may change in several calls.
    tracked: set[nn.Module] = field(default_factory=set)
    _called: set[nn.Module] = field(default_factory=set)

    def watch(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """One call, in the module's present mode."""
        paths = {each: path for path, each in module.named_modules()}
        counts = Counter(each for _, each in module.named_modules(remove_duplicate=False))
        self.tracked |= {each for each, count in counts.items() if count > 1}
        self._called.clear()
        tensors = {each: _tensors_of(each) for each in paths}
        with on_copies(module), torch.no_grad():
            numbers = {each: numbers_in(each) for each in paths}
            buffers = {each: dict(private.buffers_of(each)) for each in paths}
            for each, path in paths.items():
                self._add_hooks(each, path)
            with followed(module) as running, _Watch(self, running, module):
                module(*args, **kwargs)
            for each, path in paths.items():
                self._find_changes(each, path, numbers[each], tensors[each])
                self._find_replacements(each, path, buffers[each])

    def _find_replacements(self, module: nn.Module, path: str, before: dict[str, Any]) -> None:
        for name, x in private.buffers_of(module).items():
            if x is not before.get(name):
                self.tracked.add(module)
            if getattr(x, "shape", None) != getattr(before.get(name), "shape", None):
                text = f"a call changes the shape of the buffer {name}. Make it in its final shape."
                problem = Problem(path, frame_of(type(module).forward), text, module.training)
                # One that is neither saved nor read is a table that each call can work out again.
                self.changes[module, name] = problem
                self.problems += [problem] * private.is_persistent(module, name)

    def _add_hooks(self, module: nn.Module, path: str) -> None:
        self.problems += [Problem(path, frame_of(x), _HOOK) for x in private.backward_hooks(module)]
        for hooks in private.forward_hooks(module):
            own = {key: x for key, x in hooks.items() if not _is_a_librarys(x)}
            hooks.update({key: functools.partial(self._hook, path, x) for key, x in own.items()})
        module.register_forward_pre_hook(self._call, with_kwargs=True)

    def _find_changes(
        self, module: nn.Module, path: str, numbers: dict[str, str], tensors: dict[str, Any]
    ) -> None:
        def found(text: str) -> Problem:
            return Problem(path, frame_of(type(module).forward), text, module.training)

        for name, value in numbers_in(module).items():
            if numbers.get(name, value) != value:
                text = f"a call changes {name}, but the spec takes it as fixed. Make it a buffer."
                self.suspects.append(found(text))
        for name, x in _tensors_of(module).items():
            if _is_same(x, tensors.get(name, x)):
                continue
            if isinstance(tensors[name], nn.Parameter):
                self.problems.append(found(_PARAMETER.format(name)))
            else:
                self.changes[module, name] = found(f"a call changes {name}. Make it a buffer.")

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        (self.tracked if module in self._called else self._called).add(module)
        with contextlib.suppress(TypeError, ValueError):
            given = inspect.signature(module.forward).bind(*args, **kwargs).arguments.items()
            tensors = [(k, x.shape, x.dtype) for k, x in given if isinstance(x, torch.Tensor)]
            self.parameters.setdefault(module, tensors)

    def _hook(self, path: str, hook: Callable[..., Any], *given: Any) -> Any:
        before, result = _within_reach(hook), hook(*given)
        if result is None or [*map(id, before)] != [*map(id, _within_reach(hook))]:
            self.problems.append(Problem(path, frame_of(hook), _HOOK))
        return result


def _may_overflow(name: str, args: Any, result: Any) -> bool:
    """As a hash does. The example may hold smaller ints than later calls."""
    is_growing = name.strip("_").removeprefix("r").removeprefix("i") in ("mul", "lshift", "pow")
    if not (is_growing and getattr(result, "dtype", None) == torch.int64 and result.numel()):
        return False
    has_large_factor = any(type(x) is int and abs(x) >= _LARGE_FACTOR for x in args)
    return has_large_factor or bool(result.abs().max() >= 2**31)


class _Watch(TorchFunctionMode):
    def __init__(self, found: Rehearsal, paths: list[str], module: nn.Module) -> None:
        super().__init__()
        self._found, self._paths, self._training = found, paths, module.training
        torch.default_generator.manual_seed(_ODD_SEED)
        self._parameters = {*map(id, module.parameters())}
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
        given = (x for x in tensors_in((args, kwargs)) if isinstance(x, nn.Parameter))
        if any(id(x) not in self._parameters for x in given):
            self._found.suspects.append(self._here(_UNREGISTERED))
        if function is torch.Tensor.register_hook:
            self._found.problems.append(self._here(_HOOK))
        if torch.initial_seed() != _ODD_SEED or (kwargs or {}).get("generator"):
            self._found.problems.append(self._here(_SEED))
            torch.default_generator.manual_seed(_ODD_SEED)
        result = function(*args, **kwargs or {})
        if _may_overflow(getattr(function, "__name__", ""), args, result):
            self._found.suspects.append(self._here(_WIDE))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._check_chance()
