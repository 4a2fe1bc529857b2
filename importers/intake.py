"""The module that is imported: what is refused at a glance, and how the rest is run."""

import contextlib
import copy
import gc
import keyword
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from isolayer.importers import private
from isolayer.importers.examples import own_copy
from isolayer.importers.problems import Problem, frame_of, refusal
from isolayer.spec import SpecError
from isolayer.spec.ir.values import join


def in_float32(module: nn.Module) -> nn.Module:
    """Itself, or a copy on the CPU."""
    if not isinstance(module, nn.Module):
        raise SpecError(f"from_torch takes a torch.nn.Module, and not a {type(module).__name__}.")
    problems = [x for path, each in module.named_modules() for x in _obstacles(path, each)]
    if problems := problems or [*_ties_by_memory(module)]:
        raise refusal(module, problems)
    arrays = [*module.parameters(), *module.buffers()]
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in arrays):
        return module
    # Pruning leaves attributes that `deepcopy` refuses, and `float` converts no attribute.
    attributes = (x for each in module.modules() for x in vars(each).values() if torch.is_tensor(x))
    return copy.deepcopy(module, {id(x): own_copy(x) for x in attributes}).cpu().float()


def _ties_by_memory(module: nn.Module) -> Iterator[Problem]:
    firsts: dict[int, str] = {}
    for path, x in module.named_parameters():
        if x.numel() and (first := firsts.setdefault(x.data_ptr(), path)) != path:
            text = (
                f"it is another parameter than {first}, but shares its memory. Use one parameter "
                "in both places, or give each its own with `clone`."
            )
            yield Problem(path, None, text)


def _obstacles(path: str, module: nn.Module) -> Iterator[Problem]:
    if isinstance(module, torch.jit.ScriptModule):
        yield Problem(path, None, "it is TorchScript. Import the module that it was made from.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        yield Problem(path, None, "it only spreads work over devices. Import its `.module`.")
    arrays = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    for key in [*private.children_of(module), *arrays]:
        # The capture pastes each into Python code.
        if not key.isprintable() or {*key} & {*"\\'\""} or keyword.iskeyword(key):
            yield Problem(path, None, f"{key!r} cannot be a key. Rename it.")
    for name, x in arrays.items():
        if nn.parameter.is_lazy(x):
            yield Problem(path, None, "it is lazy, and has no weights yet. Call it once first.")
        elif x.is_meta:
            yield Problem(path, None, "it is on the meta device. Load its weights first.")
        elif x.layout != torch.strided:
            text = f"{name} is sparse. Make it dense, and a mask of it with torch.nn.utils.prune."
            yield Problem(path, None, text)
        elif x.is_complex():
            text = (
                f"{name} is complex, and a spec's fields are real. Keep torch.view_as_real of it, "
                "and use torch.view_as_complex in `forward`."
            )
            yield Problem(path, None, text)
        for hook in private.gradient_hooks(x):
            text = "a hook sees its gradient. Remove it for the import, and hook the lowered model."
            yield Problem(join(path, name), frame_of(hook), text)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Without PyTorch's compiler, shortcuts and warnings."""
    attention = torch.backends.mha
    with contextlib.ExitStack() as undo:
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the user's own calls will give them
        # A capture makes millions of objects, and each full collection would walk them all.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        yield
