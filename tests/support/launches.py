"""Each Triton kernel at the size of its benchmark."""

from isolayer.kernels.kernel import Layout, find

_SPLINE = {"bins": 16, "bound": 3, "inverse": True, "periodic": False}
_PRODUCT = {"k": 32, "by": "value"}
_SPLINES = [(None,), (None, 16), (None, 16), (None, 15)]
_PRODUCTS = [(None, 16_384), (16_384, 512)]
_MASKED = {"biased": True, "linear": True, "then": "gelu"}
_MASKS = [(None, 1024), (1024, 1024), (1024,), (1024, 1024)]
# The shapes, with None for the rows; the sizes; and the attributes.
LAUNCHES = {
    "keep_top_k short": ([(None, 64)], [8], {"by": "value"}),
    "keep_top_k long": ([(None, 100_352)], [10_035], {"by": "value"}),
    "keep_top_k few": ([(4, None)], [10_035], {"by": "value"}),
    "masked_product": (_MASKS, [], _MASKED),
    "masked_product backward": ([*_MASKS, *[(None, 1024)] * 2], [], {**_MASKED, "backward": True}),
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


def launch_of(name, dtype="float32", rows=2**15):
    shapes, sizes, attributes = LAUNCHES[name]
    layouts = [Layout(tuple(size or rows for size in shape), dtype) for shape in shapes]
    if name == "top_k_product backward":
        layouts[2] = layouts[2]._replace(dtype="int32")
    if name.startswith("masked"):
        layouts[3] = layouts[3]._replace(dtype="bool")
    return find(name.split()[0]).launch(layouts, sizes, **attributes)
