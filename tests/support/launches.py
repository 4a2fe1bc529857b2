"""Each Triton kernel at the size of its benchmark."""

from isolayer.kernels.kernel import Layout, find

_SPLINE = {"bins": 16, "bound": 3, "inverse": True, "periodic": False}
_PRODUCT = {"k": 32, "by": "value"}
_SPLINES = [(None,), (None, 16), (None, 16), (None, 15)]
_PRODUCTS = [(None, 16_384), (16_384, 512)]
# The shapes, with None for the rows; the sizes; and the attributes.
LAUNCHES = {
    "keep_top_k short": ([(None, 64)], [8], {"by": "value"}),
    "keep_top_k long": ([(None, 100_352)], [10_035], {"by": "value"}),
    "nearest_indices": ([(1, None, 64), (1, None, 64)], [17], {}),
    "spline": (_SPLINES, [], _SPLINE),
    "spline backward": ([*_SPLINES, (None,), (None,)], [], {**_SPLINE, "backward": True}),
    "top_k_product": (_PRODUCTS, [], _PRODUCT),
    "top_k_product backward": (
        [*_PRODUCTS, (None, 32), (None, 512)],
        [],
        {**_PRODUCT, "backward": True},
    ),
}


def launch_of(name, dtype="float32", rows=8192):
    shapes, sizes, attributes = LAUNCHES[name]
    layouts = [Layout(tuple(size or rows for size in shape), dtype) for shape in shapes]
    if name == "top_k_product backward":
        layouts[2] = layouts[2]._replace(dtype="int32")
    return find(name.split()[0]).launch(layouts, sizes, **attributes)
