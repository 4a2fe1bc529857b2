"""Reaches the kernels from PyTorch, through one custom op."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from isolayer.backends.runtime import dispatch
from isolayer.backends.runtime.dispatch import Dispatcher, Function, Route, Sizes, run_on_host
from isolayer.backends.runtime.setup import dtype_name
from isolayer.backends.torch.arrays import from_numpy, mapped_first, to_numpy
from isolayer.backends.torch.private import has_hooks, is_batched_gradient, is_transforming
from isolayer.backends.torch.transforms import is_exporting
from isolayer.kernels.machinery.kernel import Launch, LaunchError, Layout, as_launch_error, find
from isolayer.spec.ir.values import Array


@torch.library.custom_op("isolayer::run_kernel", mutates_args=())
def run_kernel(
    inputs: Sequence[torch.Tensor], sizes: Sequence[int], name: str, attributes: str, route: str
) -> list[torch.Tensor]:
    """`attributes` is JSON."""
    kernel, options = find(name), json.loads(attributes)
    inputs = [x.contiguous() for x in inputs]
    layouts = [*map(_layout, inputs)]
    if route == "gpu" and inputs[0].numel():
        return kernel.launch(layouts, sizes, **options).through(_launch_on_gpu, inputs)
    outputs = [_empty(inputs[0], each) for each in kernel.outputs(*layouts, *sizes, **options)]
    given, filled = ([*map(to_numpy, group)] for group in (inputs, outputs))
    run_on_host(
        kernel, route, given, filled, sizes, options, torch.get_num_threads(), in_openmp=True
    )
    return outputs


def _layout(x: torch.Tensor) -> Layout:
    return Layout(tuple(x.shape), dtype_name(x.dtype))


def _empty(like: torch.Tensor, layout: Layout) -> torch.Tensor:
    return like.new_empty(layout.shape, dtype=getattr(torch, layout.dtype))


def _launch_on_gpu(launch: Launch, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    outputs = [_empty(inputs[0], layout) for layout in launch.outputs]
    arguments = launch.arguments([*inputs, *outputs])
    # Triton launches on the current device, in that device's current stream.
    with torch.cuda.device_of(inputs[0]), as_launch_error():
        launch.function[launch.grid](**arguments, **launch.options(torch.version.hip is None))
    return outputs


@run_kernel.register_fake
def _empty_outputs(
    inputs: Sequence[torch.Tensor], sizes: Any, name: str, attributes: str, route: str
) -> Any:
    layouts = find(name).outputs(*map(_layout, inputs), *sizes, **json.loads(attributes))
    return [_empty(inputs[0], layout) for layout in layouts]


def _save_mask(ctx: Any, inputs: object, output: list[torch.Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _through_mask(ctx: Any, cotangents: list[torch.Tensor | None]) -> tuple[Any, ...]:
    """Only a kernel that gives a mask is ever called on a tensor that needs a gradient."""
    gradient = (
        None if cotangents[0] is None else torch.where(ctx.saved_tensors[0], cotangents[0], 0)
    )
    return [gradient], None, None, None, None


run_kernel.register_autograd(_through_mask, setup_context=_save_mask)


@run_kernel.register_vmap
def _as_more_rows(info: Any, axes: Any, inputs: Any, *details: Any) -> Any:
    outputs = run_kernel(mapped_first(inputs, axes[0], info.batch_size), *details)
    return outputs, [0] * len(outputs)


def _plain_gradients(
    plain: Function, arrays: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor]
) -> Any:
    floats = [x for x in arrays if x.is_floating_point()]
    flags = arrays[len(floats) :]
    return torch.func.vjp(lambda *given: plain(*given, *flags), *floats)[1](tuple(cotangents))


def _is_transformed(cotangents: Sequence[torch.Tensor]) -> bool:
    """Whether a backward pass is itself being differentiated or mapped, as its forward was not."""
    if torch.is_grad_enabled() or is_transforming():
        return True
    return not torch.compiler.is_compiling() and any(map(is_batched_gradient, cotangents))


class _WithBackwardKernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Function, plain: Function, residuals: int, *arrays: torch.Tensor
    ) -> Any:
        outputs = run(arrays, False)
        ctx.run, ctx.plain, ctx.count, results = run, plain, len(arrays), len(outputs) - residuals
        ctx.save_for_backward(*arrays, *outputs[results:])
        return tuple(outputs[:results])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        found = None if _is_transformed(cotangents) else ctx.run([*saved, *cotangents], True)
        if found is None:
            found = _plain_gradients(ctx.plain, saved[: ctx.count], cotangents)
        return None, None, None, *found, *[None] * (ctx.count - len(found))


def gpu_architecture(device: torch.device) -> int | str:
    """NVIDIA's compute capability, such as 90, or AMD's name, such as "gfx942"."""
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.partition(":")[0] if torch.version.hip else 10 * card.major + card.minor


def _kind(device: torch.device) -> str:
    return "gpu" if device.type == "cuda" else device.type


def _to_card(arrays: Sequence[Array], card: torch.device) -> list[torch.Tensor]:
    return [from_numpy(x).to(card) for x in arrays]


class _Dispatcher(Dispatcher[torch.Tensor]):
    def __init__(self, name: str, attributes: Mapping[str, object], plain: Function) -> None:
        super().__init__(name, attributes, plain)
        self._forward_json = json.dumps(self.options())
        self._backward_json = json.dumps(self.options(backward=True))

    # torch.compile runs this as it traces, rather than tracing it.
    @torch.compiler.assume_constant_result
    def plan(self, *details: Any) -> tuple[Route, str | None]:
        return super().plan(*details)

    def devices(self, x: torch.Tensor, mode: str) -> tuple[str, ...]:
        return (_kind(x.device),)

    def card(self, x: torch.Tensor) -> torch.device:
        return x.device

    def is_compiled(self) -> bool:
        return torch.compiler.is_compiling()

    def obstacle(self, arrays: Sequence[torch.Tensor], sizes: Sizes, device: str) -> str | None:
        x = arrays[0]
        if is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return "an exported program cannot hold it"
        if self.kernel.is_product and _is_autocast(x):
            return "autocast gives the product another dtype"
        for other in arrays[1:]:  # Triton would follow a pointer into another card's memory
            if other.device != x.device:
                return "its arrays are on different devices"
        return None

    def should_launch(self, routes: Sequence[Route], arrays: Sequence[torch.Tensor]) -> bool:
        return routes[0] != "plain" and not (self.kernel.gradient == "kernel" and is_transforming())

    def is_capturing(self, card: Any) -> bool:
        return card.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[torch.Tensor], sizes: Sizes
    ) -> Any:
        def run(inputs: Sequence[torch.Tensor], backward: bool = False) -> Any:
            options = self._backward_json if backward else self._forward_json
            try:
                return run_kernel(list(inputs), sizes, self.kernel.name, options, routes[0])
            except LaunchError as error:
                if not backward:
                    raise
                self.give_up(mode, error)
                return None

        if self.kernel.gradient is None:
            return run([x.detach() for x in arrays])[0].long()
        if self.kernel.gradient == "kernel":
            views = (x.view_as(x) for x in arrays)  # torch.compile refuses one tensor as two inputs
            results = _WithBackwardKernel.apply(
                run, self.plain_at(sizes), self.kernel.residuals, *views
            )
            return results if len(results) > 1 else results[0]
        if is_transforming():  # they cannot differentiate a custom op, so it only selects
            return torch.where(run([arrays[0].detach()])[1], arrays[0], 0)
        return run(arrays)[0]

    def probe_kernel(
        self, card: Any, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        from isolayer.kernels.machinery.machine import launching_on

        options = self._backward_json if backward else self._forward_json
        with launching_on(gpu_architecture(card)):
            outputs = run_kernel(_to_card(arrays, card), sizes, self.kernel.name, options, "gpu")
        return [*map(to_numpy, outputs)]

    def probe_plain_form(
        self,
        card: Any,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        plain, tensors = self.plain_at(sizes), _to_card(arrays, card)
        gradients = (
            _plain_gradients(plain, tensors, _to_card(cotangents, card)) if cotangents else ()
        )
        return [*map(to_numpy, (*plain(*tensors), *gradients))]


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    return lambda plain: _Dispatcher(name, attributes, plain).call


def after_top_k(x: torch.Tensor, *children: Any, rank: int | None = None) -> torch.Tensor:
    def is_watched(module: torch.nn.Module) -> bool:
        # Autocast would give the product another dtype than a kernel does.
        return has_hooks(module) or _is_autocast(x)

    return dispatch.after_top_k(x, *children, rank=rank, is_watched=is_watched)  # type: ignore[misc]


def _is_autocast(x: torch.Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
