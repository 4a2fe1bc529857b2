"""Each strategy and pass of each Triton kernel at a real size, by its name in `TILINGS`."""

from typing import Any, NamedTuple

from isolayer.kernels.machinery.kernel import Kernel, Launch, Layout, find


class Workload(NamedTuple):
    shapes: list[tuple[int | None, ...]]  # with None for the size that may grow
    sizes: list[int]
    attributes: dict[str, Any]
    rows: int  # that size, in the kernel's benchmark
    dtypes: dict[int, str] | None = None  # by position, of the arrays that are no floats


_TOP_K = {"by": "value"}
_MASKED = {"biased": True, "linear": True, "then": "gelu"}
_SPLINE = {"bins": 16, "bound": 3, "inverse": True, "periodic": False}
_PRODUCT = {"k": 32, "by": "value"}
_BACK = {"backward": True}

WORKLOADS = {
    "keep_top_k short": Workload([(None, 64)], [8], _TOP_K, 100_352),
    "keep_top_k wide": Workload([(None, 4096)], [32], _TOP_K, 2048),
    "keep_top_k long": Workload([(32, None)], [10_035], _TOP_K, 100_352),
    "masked_product": Workload(
        [(None, 1024), (1024, 1024), (1024,), (1024, 1024)], [], _MASKED, 64, {3: "bool"}
    ),
    "masked_product backward": Workload(
        [(None, 1024), (1024, 1024), (1024,), (1024, 1024), (None, 1024), (None, 1024)],
        [],
        _MASKED | _BACK,
        64,
        {3: "bool"},
    ),
    "nearest_indices": Workload([(1, None, 64), (1, None, 64)], [17], {}, 8192),
    "spline": Workload([(None,), (None, 16), (None, 16), (None, 15)], [], _SPLINE, 131_072),
    "spline backward": Workload(
        [(None,), (None, 16), (None, 16), (None, 15), (None,), (None,)],
        [],
        _SPLINE | _BACK,
        131_072,
    ),
    "top_k_product": Workload([(None, 16_384), (16_384, 512)], [], _PRODUCT, 1024),
    "top_k_product backward": Workload(
        [(None, 16_384), (16_384, 512), (None, 32), (None, 512)],
        [],
        _PRODUCT | _BACK,
        1024,
        {2: "int32"},
    ),
}


def kernel_of(name: str) -> Kernel:
    return find(name.split()[0])


def launch_of(name: str, dtype: str = "float32", rows: int | None = None) -> Launch:
    workload = WORKLOADS[name]
    layouts = [
        Layout(
            tuple(size or rows or workload.rows for size in shape),
            (workload.dtypes or {}).get(position, dtype),
        )
        for position, shape in enumerate(workload.shapes)
    ]
    return kernel_of(name).launch(layouts, workload.sizes, **workload.attributes)
