"""Reaches the kernels from PyTorch, through one custom op."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from isolayer.backends.runtime import dispatch
from isolayer.backends.runtime.dispatch import Dispatcher, Function, Route
from isolayer.backends.runtime.kernel_places import as_released
from isolayer.backends.runtime.setup import dtype_name
from isolayer.backends.torch.arrays import from_numpy, mapped_first, to_numpy
from isolayer.backends.torch.private import has_hooks, is_batched_gradient, is_transforming
from isolayer.backends.torch.transforms import is_exporting
from isolayer.kernels.machinery.bound import (
    LaunchError,
    Layout,
    Needed,
    Roles,
    Sizes,
    as_launch_error,
    picked,
    replaced,
)
from isolayer.spec.ir.values import Array

if TYPE_CHECKING:
    from isolayer.kernels.machinery.schedule import Schedule

_NAMES = {x: dtype_name(x) for x in vars(torch).values() if isinstance(x, torch.dtype)}
_DISPATCHERS: dict[str, "_Dispatcher"] = {}  # a custom op takes no object


@torch.library.custom_op("isolayer::run_kernel", mutates_args=())
def run_kernel(
    inputs: Sequence[torch.Tensor],
    sizes: Sequence[int],
    key: str,
    route: str,
    backward: bool,
    needed: Sequence[bool] | None = None,
) -> list[torch.Tensor]:
    op, inputs, sizes = _DISPATCHERS[key], [x.contiguous() for x in inputs], tuple(sizes)
    if route == "gpu":
        return _on_gpu(op, inputs, sizes, backward)
    outputs = _empty_outputs(inputs, sizes, key, route, backward)
    given, filled = [*map(_borrowed, inputs)], [*map(to_numpy, outputs)]
    threads = torch.get_num_threads()
    op.run_on_host(route, given, filled, sizes, backward, threads, in_openmp=True, needed=needed)  # type: ignore[arg-type]
    return outputs


def _borrowed(x: torch.Tensor) -> Array:
    """`numpy()` would forbid resizing its storage for good, which is how FSDP frees a weight."""
    if x.dtype == torch.bfloat16:
        return _borrowed(x.view(torch.int16)).view("bfloat16")
    return np.from_dlpack(x.detach().resolve_neg())


def _layouts(arrays: Sequence[torch.Tensor]) -> tuple[Layout, ...]:
    return tuple([Layout(tuple(x.shape), _NAMES[x.dtype]) for x in arrays])


def _empty(like: torch.Tensor, layout: Layout) -> torch.Tensor:
    return like.new_empty(layout.shape, dtype=getattr(torch, layout.dtype))


def _empty_outputs(
    inputs: Sequence[torch.Tensor],
    sizes: Sizes,
    key: str,
    route: str,
    backward: bool,
    needed: Needed = None,
) -> list[torch.Tensor]:
    layouts = _DISPATCHERS[key].kernel.outputs(_layouts(inputs), sizes, backward)
    return [_empty(inputs[0], layout) for layout in layouts]


run_kernel.register_fake(_empty_outputs)


def _on_gpu(
    op: "_Dispatcher", inputs: Sequence[torch.Tensor], sizes: Sizes, backward: bool
) -> list[torch.Tensor]:
    from isolayer.kernels.machinery.schedule import schedule_of
    from isolayer.kernels.machinery.tuning import tuned

    schedule, card = schedule_of(op.kernel, _layouts(inputs), sizes, backward), inputs[0].device
    if schedule.has_choices:
        prepare = None if op.is_capturing(card) else functools.partial(_prepared, card)
        schedule = tuned(schedule, gpu_name(card), prepare)
    return _launch_on_gpu(schedule, inputs)


def _launch_on_gpu(schedule: "Schedule", inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    buffers = [*inputs, *(_empty(inputs[0], each) for each in schedule.buffers[len(inputs) :])]
    # Triton launches on the current device, in that device's current stream.
    with torch.cuda.device_of(inputs[0]), as_launch_error():
        for step in schedule.steps:
            for at in step.zeroed:
                buffers[at].zero_()
            options = step.options(is_nvidia=torch.version.hip is None)
            # A function may have `num_stages` or `num_warps` as a parameter too.
            step.function[step.grid](**(step.arguments(buffers) | options))
    return [buffers[at].to(getattr(torch, layout.dtype)) for at, layout in schedule.filled()]


def _prepared(
    card: torch.device, schedule: "Schedule", arrays: list[Array]
) -> Callable[[], object]:
    tensors = _to_card(arrays, card)
    return lambda: _launch_on_gpu(schedule, tensors)[0].flatten()[0].item()


def _save_mask(ctx: Any, inputs: object, output: list[torch.Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _through_mask(ctx: Any, cotangents: list[torch.Tensor | None]) -> tuple[Any, ...]:
    """Only a kernel that selects is ever called on a tensor that needs a gradient."""
    gradient = (
        None if cotangents[0] is None else torch.where(ctx.saved_tensors[0], cotangents[0], 0)
    )
    # PyTorch leaves out last arguments that have their defaults.
    return [gradient], *[None] * (len(ctx.needs_input_grad) - 1)


run_kernel.register_autograd(_through_mask, setup_context=_save_mask)


@run_kernel.register_vmap
def _mapped(info: Any, axes: Any, inputs: Any, sizes: Any, key: str, *details: Any) -> Any:
    """One call with more rows, or else one for each example."""
    kernel, count = _DISPATCHERS[key].kernel, info.batch_size
    whole = mapped_first(inputs, axes[0], count)
    layouts = tuple(Layout(x.shape[1:], x.dtype) for x in _layouts(whole))
    is_shared = [axis is None for axis in axes[0]]
    if not count:
        found = kernel.outputs(layouts, sizes, False)
        outputs = [_empty(whole[0], Layout((0, *y.shape), y.dtype)) for y in found]
    elif kernel.takes_as_rows(layouts, sizes, is_shared, count):
        pairs = zip(whole, inputs, kernel.batched, strict=True)
        outputs = run_kernel([x if own else y for x, y, own in pairs], sizes, key, *details)
    else:
        rows = [run_kernel([x[at] for x in whole], sizes, key, *details) for at in range(count)]
        outputs = [*map(torch.stack, zip(*rows, strict=True))]
    return outputs, [0] * len(outputs)


def _plain_gradients(
    plain: Function,
    roles: Roles,
    arrays: Sequence[torch.Tensor],
    cotangents: Sequence[torch.Tensor],
) -> Any:
    function, floats = roles.of_floats(plain, arrays), picked(arrays, roles.floats)
    return torch.func.vjp(function, *floats)[1](tuple(cotangents))


def _is_transformed(cotangents: Sequence[torch.Tensor]) -> bool:
    """Whether a backward pass is itself being differentiated or mapped, as its forward was not."""
    if torch.is_grad_enabled() or is_transforming():
        return True
    return not torch.compiler.is_compiling() and any(map(is_batched_gradient, cotangents))


class _WithBackwardKernel(torch.autograd.Function):
    """`run` gives None for a pass that the plain form must make."""

    @staticmethod
    def forward(
        ctx: Any, run: Function, plain: Function, roles: Roles, *arrays: torch.Tensor
    ) -> Any:
        outputs = run(arrays)
        if outputs is None:
            outputs = plain(*arrays)
        ctx.run, ctx.plain, ctx.roles = run, plain, roles
        ctx.save_for_backward(*arrays, *outputs[roles.first_saved :])
        return tuple(outputs[: roles.results])

    @staticmethod
    def backward(ctx: Any, *of_results: torch.Tensor) -> tuple[Any, ...]:
        saved, roles = ctx.saved_tensors, ctx.roles
        cotangents = picked(of_results, roles.float_results)
        needed = picked(ctx.needs_input_grad[3:], roles.floats)
        found = None if _is_transformed(cotangents) else ctx.run([*saved, *cotangents], needed)
        if found is None:
            found = _plain_gradients(ctx.plain, roles, saved[: roles.arguments], cotangents)
        found = [x if is_needed else None for x, is_needed in zip(found, needed, strict=True)]
        return None, None, None, *replaced([None] * roles.arguments, roles.floats, found)


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def gpu_architecture(device: torch.device) -> int | str:
    """NVIDIA's compute capability, such as 90, or AMD's name, such as "gfx942"."""
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.partition(":")[0] if torch.version.hip else 10 * card.major + card.minor


def _kind(device: torch.device) -> str:
    return "gpu" if device.type == "cuda" else device.type


def _to_card(arrays: Sequence[Array], card: torch.device) -> list[torch.Tensor]:
    return [from_numpy(x).to(card) for x in arrays]


class _Dispatcher(Dispatcher[torch.Tensor]):
    def __init__(self, plain: Function, place: str, **description: Any) -> None:
        super().__init__(plain, place, **description)
        # Inductor's cache outlives the process, so the key follows all that decides the outputs.
        parts = self.kernel.definition.parts
        functions = [
            description["results"],
            *(x.load() for k, x in parts.items() if k == "residuals"),
        ]
        codes = [x.__code__ for x in functions if hasattr(x, "__code__")]
        details = self.kernel.options, [(x.co_code, x.co_consts, x.co_names) for x in codes]
        self._key = f"{self.kernel.name} {hashlib.sha256(repr(details).encode()).hexdigest()[:8]}"
        while _DISPATCHERS.setdefault(self._key, self) is not self:
            self._key += "'"

    # torch.compile runs this as it traces, rather than tracing it.
    @torch.compiler.assume_constant_result
    def plan(self, *details: Any) -> tuple[Route, str | None]:
        return super().plan(*details)

    def devices(self, x: torch.Tensor, mode: str) -> tuple[str, ...]:
        return (_kind(x.device),)

    def card(self, x: torch.Tensor) -> torch.device:
        return x.device

    def layouts(self, arrays: Sequence[torch.Tensor]) -> tuple[Layout, ...]:
        return _layouts(arrays)

    def is_compiled(self) -> bool:
        return torch.compiler.is_compiling()

    def obstacle(self, arrays: Sequence[torch.Tensor], sizes: Sizes, device: str) -> str | None:
        x = arrays[0]
        if is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return "an exported program cannot hold it"
        if self.follows_autocast and _is_autocast(x):
            return "autocast gives the product another dtype"
        for other in arrays[1:]:  # Triton would follow a pointer into another card's memory
            if other.device != x.device:
                return "its arrays are on different devices"
        return None

    def should_launch(self, routes: Sequence[Route], arrays: Sequence[torch.Tensor]) -> bool:
        return routes[0] != "plain"

    def is_capturing(self, card: Any) -> bool:
        return card.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[torch.Tensor], sizes: Sizes
    ) -> Any:
        def run(inputs: Sequence[torch.Tensor], needed: Needed = None) -> Any:
            backward = needed is not None
            if not self.has_pass(routes[0], backward):
                return None
            try:
                return run_kernel(list(inputs), sizes, self._key, routes[0], backward, needed)
            except LaunchError as error:
                if not backward:
                    raise
                self.give_up(mode, error)
                return None

        # `torch.func` cannot differentiate a custom op, nor run a backward kernel.
        if self.kernel.definition.selects:
            if is_transforming():
                return torch.where(run([arrays[0].detach()])[1], arrays[0], 0)
            return run(arrays)[0]
        roles, plain = self.kernel.roles(_layouts(arrays), sizes), self.plain_at(sizes)
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
        if not roles.is_differentiable:
            results = (run([x.detach() for x in arrays]) or plain(*arrays))[: roles.results]
        elif is_transforming():
            results = plain(*arrays)
        elif not is_recorded:  # Dynamo would then call `forward` with the wrong arguments
            results = (run(arrays) or plain(*arrays))[: roles.results]
        else:
            views = [x.view_as(x) for x in arrays]  # torch.compile refuses one tensor as two inputs
            results = _WithBackwardKernel.apply(run, plain, roles, *views)
        return tuple(results) if len(results) > 1 else results[0]

    def probe_kernel(
        self, card: Any, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        from isolayer.kernels.machinery.machine import launching_on

        with launching_on(gpu_architecture(card)):
            outputs = _on_gpu(self, _to_card(arrays, card), sizes, backward)
        return [*map(to_numpy, outputs)]

    def probe_plain_form(
        self,
        card: Any,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        plain, tensors = self.plain_at(sizes), _to_card(arrays, card)
        found = [*plain(*tensors)]
        if cotangents:
            roles = self.kernel.roles(_layouts(tensors), sizes)
            found += _plain_gradients(plain, roles, tensors, _to_card(cotangents, card))
        return [*map(to_numpy, found)]


kernel = _Dispatcher.decorator


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """`kernel`, as files of release 0.1 call it."""
    return kernel(**as_released(name, attributes))


def after_top_k(x: torch.Tensor, *children: Any, rank: int | None = None) -> torch.Tensor:
    def is_watched(module: torch.nn.Module) -> bool:
        # Autocast would give the product another dtype than a kernel does.
        return has_hooks(module) or _is_autocast(x)

    return dispatch.after_top_k(x, *children, rank=rank, is_watched=is_watched)  # type: ignore[misc]


def _is_autocast(x: torch.Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
