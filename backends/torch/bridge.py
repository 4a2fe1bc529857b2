"""Reaches the kernels from PyTorch, through one custom op."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from isolayer.backends import fusing
from isolayer.backends.building import dtype_name
from isolayer.backends.fast_ops import FastOp, as_tuple, run_on_host
from isolayer.backends.torch.arrays import from_numpy, to_numpy
from isolayer.backends.torch.private import has_hooks, is_transforming
from isolayer.kernels.kernel import Launch, Layout, find

_Function = Callable[..., Any]


@torch.library.custom_op("isolayer::run_kernel", mutates_args=())
def run_kernel(
    inputs: Sequence[torch.Tensor], sizes: Sequence[int], name: str, attributes: str, route: str
) -> list[torch.Tensor]:
    """`attributes` is JSON."""
    kernel, options = find(name), json.loads(attributes)
    inputs = [x.contiguous() for x in inputs]
    layouts = [*map(_layout, inputs)]
    outputs = [_empty(inputs[0], each) for each in kernel.outputs(*layouts, *sizes, **options)]
    if route != "gpu":
        given, filled = ([*map(to_numpy, group)] for group in (inputs, outputs))
        run_on_host(kernel, route, given, filled, sizes, options, torch.get_num_threads())
    elif outputs[0].numel():
        launch_on_gpu(kernel.launch(layouts, sizes, **options), [*inputs, *outputs])
    return outputs


def _layout(x: torch.Tensor) -> Layout:
    return Layout(tuple(x.shape), dtype_name(x.dtype))


def _empty(like: torch.Tensor, layout: Layout) -> torch.Tensor:
    return like.new_empty(layout.shape, dtype=getattr(torch, layout.dtype))


def launch_on_gpu(launch: Launch, buffers: Sequence[torch.Tensor]) -> None:
    # Triton launches on the current device, in that device's current stream.
    with torch.cuda.device_of(buffers[0]):
        launch.function[launch.grid](
            *buffers,
            **launch.sizes,
            **launch.constants,
            num_warps=launch.warps,
            num_stages=launch.stages,
        )


@run_kernel.register_fake
def _empty_outputs(inputs: Any, sizes: Any, name: str, attributes: str, route: str) -> Any:
    layouts = find(name).outputs(*map(_layout, inputs), *sizes, **json.loads(attributes))
    return [_empty(inputs[0], layout) for layout in layouts]


def _save_mask(ctx: Any, inputs: Any, output: list[torch.Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _through_mask(ctx: Any, upstream: list[Any]) -> tuple[Any, ...]:
    """Only a kernel that gives a mask is ever called on a tensor that needs a gradient."""
    gradient = None if upstream[0] is None else torch.where(ctx.saved_tensors[0], upstream[0], 0)
    return [gradient], None, None, None, None


run_kernel.register_autograd(_through_mask, setup_context=_save_mask)


@run_kernel.register_vmap
def _as_more_rows(info: Any, axes: Any, inputs: Any, *details: Any) -> Any:
    inputs = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(inputs, axes[0], strict=True)
    ]
    outputs = run_kernel(inputs, *details)
    return outputs, [0] * len(outputs)


class _WithBackwardKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Function, plain: _Function, notes: int, *arrays: Any) -> Any:
        outputs = run(arrays, False)
        ctx.run, ctx.plain, ctx.count, results = run, plain, len(arrays), len(outputs) - notes
        ctx.save_for_backward(*arrays, *outputs[results:])
        return tuple(outputs[:results])

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # for a second derivative
            pull_back = torch.func.vjp(ctx.plain, *ctx.saved_tensors[: ctx.count])[1]
            return None, None, None, *pull_back(upstream)
        return None, None, None, *ctx.run([*ctx.saved_tensors, *upstream], True)


def with_kernels(name: str, **attributes: Any) -> Callable[[_Function], _Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)
    ahead, back, gradient = *map(json.dumps, map(op.options, (False, True))), op.kernel.gradient

    def decorate(plain: _Function) -> _Function:
        def by_kernel(arrays: list[torch.Tensor], sizes: tuple[int, ...], route: str) -> Any:
            def run(inputs: Sequence[torch.Tensor], backward: bool = False) -> Any:
                return run_kernel(list(inputs), sizes, name, back if backward else ahead, route)

            def all_plain(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
                return as_tuple(plain(*given, *sizes))

            if gradient is None:
                return run([x.detach() for x in arrays])[0].long()
            if gradient == "kernel":
                # torch.compile refuses one tensor as two inputs.
                views = (x.view_as(x) for x in arrays)
                results = _WithBackwardKernel.apply(run, all_plain, op.kernel.notes, *views)
                return results if len(results) > 1 else results[0]
            if is_transforming():  # they cannot differentiate a custom op, so it only selects
                return torch.where(run([arrays[0].detach()])[1], arrays[0], 0)
            return run(arrays)[0]

        # torch.compile runs this as it traces, rather than tracing it.
        @torch.compiler.assume_constant_result
        def plan(mode: str, device: torch.device, dtype: torch.dtype, exporting: bool) -> Any:
            def compare(probe: list[Any], sizes: tuple[int, ...]) -> Any:
                arrays = [from_numpy(x).to(device) for x in probe]
                results = by_kernel(arrays, sizes, "gpu"), plain(*arrays, *sizes)
                return [[*map(to_numpy, as_tuple(each))] for each in results]

            kind = "gpu" if device.type == "cuda" else device.type
            obstacle = "an exported program cannot hold it" if exporting else None
            return op.plan(mode, kind, dtype_name(dtype), obstacle, compare)

        def fast(*operands: Any, layer: Any) -> Any:
            (arrays, sizes), mode = op.split(operands), layer._manifest.kernels
            exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
            route, refusal = plan(mode, arrays[0].device, arrays[0].dtype, exporting)
            if refusal:
                op.refuse(layer, refusal)
            is_empty = arrays[0].numel() == 0
            if route == "plain" or is_empty or (gradient == "kernel" and is_transforming()):
                return plain(*operands)
            return by_kernel(arrays, sizes, route)

        return fast

    return decorate


def after_top_k(x: torch.Tensor, *children: Any, rank: int | None = None) -> torch.Tensor:
    def is_watched(module: torch.nn.Module) -> bool:
        # Autocast would give the product another dtype than a kernel does.
        return has_hooks(module) or _is_autocast(x)

    return fusing.after_top_k(x, *children, rank=rank, is_watched=is_watched)  # type: ignore[misc]


def _is_autocast(x: torch.Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
