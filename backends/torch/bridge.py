"""Reaches the kernels from PyTorch, through one custom op."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from isolayer.backends.building import dtype_name
from isolayer.backends.fast_ops import FastOp, run_on_host
from isolayer.backends.torch.arrays import from_numpy, to_numpy
from isolayer.backends.torch.private import is_transforming
from isolayer.kernels.kernel import Launch, Layout, aligned_empty, find

_Function = Callable[..., torch.Tensor]
# Memory of this size comes fresh from the system, and faulting it in takes longer than the kernel.
# NumPy asks for huge pages, and PyTorch does not.
_HUGE_PAGES_FROM = 16 << 20


@torch.library.custom_op("isolayer::run_kernel", mutates_args=())
def run_kernel(
    x: torch.Tensor, sizes: Sequence[int], name: str, attributes: str, route: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the result and the mask of kept entries. `attributes` is JSON."""
    kernel, options = find(name), json.loads(attributes)
    x, layout = x.contiguous(), Layout(tuple(x.shape), dtype_name(x.dtype))
    if route == "gpu":
        result, kept = _empty_outputs(x)
        if x.numel():
            launch_on_gpu(kernel.launch(layout, sizes, **options), [x, result, kept])
        return result, kept
    if x.nbytes < _HUGE_PAGES_FROM:
        result, kept = _empty_outputs(x)
    else:
        result, kept = (from_numpy(aligned_empty(output)) for output in kernel.outputs(layout))
    outputs = [to_numpy(result), to_numpy(kept)]
    run_on_host(kernel, route, to_numpy(x), outputs, sizes, options, torch.get_num_threads())
    return result, kept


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
def _empty_outputs(x: torch.Tensor, *details: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


def _save_mask(ctx: Any, inputs: Any, output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, upstream: torch.Tensor | None, _: None) -> tuple[Any, ...]:
    gradient = None if upstream is None else torch.where(ctx.saved_tensors[0], upstream, 0)
    return gradient, None, None, None, None


run_kernel.register_autograd(_backward, setup_context=_save_mask)


@run_kernel.register_vmap
def _as_more_rows(info: Any, axes: Any, x: torch.Tensor, *details: Any) -> Any:
    return run_kernel(x.movedim(axes[0], 0), *details), (0, 0)


def with_kernels(name: str, **attributes: Any) -> Callable[[_Function], _Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op, encoded = FastOp(name, attributes), json.dumps(attributes)

    def decorate(plain: _Function) -> _Function:
        # torch.compile runs this as it traces, rather than tracing it.
        @torch.compiler.assume_constant_result
        def plan(mode: str, device: torch.device, dtype: torch.dtype, exporting: bool) -> Any:
            def compare(probe: Any, sizes: tuple[int, ...]) -> tuple[Any, Any]:
                x = from_numpy(probe).to(device)
                fast = run_kernel(x, sizes, name, encoded, "gpu")[0]
                return to_numpy(fast), to_numpy(plain(x, *sizes))

            kind = "gpu" if device.type == "cuda" else device.type
            obstacle = "an exported program cannot hold it" if exporting else None
            return op.plan(mode, kind, dtype_name(dtype), obstacle, compare)

        def fast(x: torch.Tensor, *sizes: int, layer: Any) -> torch.Tensor:
            exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
            route, refusal = plan(layer._manifest.kernels, x.device, x.dtype, exporting)
            if refusal:
                op.refuse(layer, refusal)
            if route == "plain":
                return plain(x, *sizes)
            if is_transforming():  # they cannot differentiate a custom op, so it only selects
                return torch.where(run_kernel(x.detach(), sizes, name, encoded, route)[1], x, 0)
            return run_kernel(x, sizes, name, encoded, route)[0]

        return fast

    return decorate
