"""The module that is imported: what is refused at a glance, and how the rest is run."""

import contextlib
import copy
import gc
import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from isolayer.importers import private
from isolayer.importers.problems import Problem, frame_of, refusal
from isolayer.spec import SpecError
from isolayer.spec.ir.values import join


def in_float32(module: nn.Module) -> nn.Module:
    """Itself, or a copy on the CPU."""
    if not isinstance(module, nn.Module):
        raise SpecError(f"from_torch takes a torch.nn.Module, and not a {type(module).__name__}.")
    if problems := [x for path, each in module.named_modules() for x in _obstacles(path, each)]:
        raise refusal(module, problems)
    arrays = [*module.parameters(), *module.buffers()]
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in arrays):
        return module
    return copy.deepcopy(module).cpu().float()


def _obstacles(path: str, module: nn.Module) -> Iterator[Problem]:
    if isinstance(module, torch.jit.ScriptModule):
        yield Problem(path, None, "it is TorchScript. Import the module that it was made from.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        yield Problem(path, None, "it only spreads work over devices. Import its `.module`.")
    arrays = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    for key in [*private.children_of(module), *arrays]:
        # The capture pastes each into Python code, between quotes.
        if not key.isprintable() or {*key} & {*"\\'\""}:
            yield Problem(path, None, f"{key!r} cannot be a key. Rename it.")
    for name, x in arrays.items():
        if x.is_meta:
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
def plainly(module: nn.Module) -> Iterator[None]:
    """Without PyTorch's compiler and shortcuts. Afterwards its attributes are as they were."""
    is_lazy = any(map(nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers())))
    attributes = {} if is_lazy else {each: dict(vars(each)) for each in module.modules()}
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
        for each, own in attributes.items():
            undo.callback(vars(each).update, own)
        yield
