import numpy as np
import pytest

from isolayer import lower, ops
from isolayer.conformance.cases.trials import as_layer

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "call",
    [
        *("reshape(-1)", "reshape(x.shape[0], -1)", "reshape((4, *x.shape[:-1]))"),
        *("transpose()", "transpose(1, 0, 2)", "transpose([2, 0, 1])", "swapaxes(0, -1)"),
        *(
            "sum()",
            "mean(-1)",
            "max(axis=(0, 1), keepdims=True)",
            "min(1, keepdims=True).squeeze(1)",
        ),
        "astype(bool)",
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_method_is_numpys(call, backend):
    function = eval(f"lambda x: x.{call}")
    np.testing.assert_array_equal(lower(as_layer(function, "n 3 4"), backend)(X), function(X))


def test_a_primitive_may_be_a_lambda():
    sinc = ops.primitive(torch="torch.sinc(x)")(lambda x: np.sinc(x))
    np.testing.assert_allclose(
        lower(as_layer(sinc, "..."), "torch")(X / 7), np.sinc(X / 7), 0, 1e-6
    )
