"""Convolution and pooling. Images are [batch, *sizes, channels]."""

from dataclasses import KW_ONLY

from isolayer.layers.activation import Activation, resolve
from isolayer.layers.options import Padding, Sizes, axis_names, check_divisor, check_flag, window_of
from isolayer.spec import Layer, SpecError, Tensor, Trainable, init, ops, shaped, static, trainable

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


class Conv(Layer):
    """`activation(conv(x, weight) + bias)`, on channels-last input.

    `kernel_size` is a tuple of 1 to 3 sizes, or one number for a square. `padding` is "valid",
    "same", a number of cells, or for each axis a number or a pair. It holds zeros, or follows
    another `padding_mode` of `ops.pad`. Pass `bias=None` for no bias.

    It is like `nn.Conv2d`; for `nn.Conv1d` write `kernel_size=(3,)`. `weight` is [*window, n_in /
    groups, n_out].

    >>> lower(layers.Conv(3, 16, 3, padding="same"), "numpy")(np.ones((5, 8, 8, 3))).shape
    (5, 8, 8, 16)
    """

    n_in: int = static()
    n_out: int = static()
    kernel_size: Sizes = static()
    stride: Sizes = static(default=1)
    padding: Padding = static(default="valid")
    dilation: Sizes = static(default=1)
    groups: int = static(default=1)
    transposed: bool = static(default=False)
    output_padding: Sizes = static(default=0)
    activation: Activation = static(default=None)
    weight: Trainable = trainable("window n_in//groups n_out", default=init.glorot)
    bias: Trainable = trainable("n_out", default=init.zeros)
    _: KW_ONLY
    padding_mode: str = static(default="constant")

    def __post_init__(self) -> None:
        window_of("kernel_size", self.kernel_size)
        check_divisor("groups", self.groups, n_in=self.n_in, n_out=self.n_out)
        check_flag("transposed", self.transposed)
        resolve(self.activation)
        if self.output_padding and not self.transposed:
            raise SpecError("field 'output_padding' needs transposed=True. Use `padding`.")
        if self.padding_mode not in _MODES[: 1 if self.transposed else None]:
            fix = "Leave it out with transposed=True" if self.transposed else f"Use one of {_MODES}"
            raise SpecError(f"field 'padding_mode' is {self.padding_mode!r}. {fix}.")

    @property
    def window(self) -> tuple[int, ...]:
        return window_of("kernel_size", self.kernel_size)

    @property
    def axes(self) -> tuple[str, ...]:
        return axis_names(self.window)

    @shaped("batch axes n_in")
    def forward(self, x: Tensor) -> Tensor:
        options = {k: getattr(self, k) for k in ("stride", "padding", "dilation", "groups")}
        if self.transposed:
            options["output_padding"] = self.output_padding
        else:
            options["padding_mode"] = self.padding_mode
        convolve = ops.conv_transpose if self.transposed else ops.conv
        return resolve(self.activation)(convolve(x, self.weight, self.bias, **options))


class _Pool(Layer):
    kernel_size: Sizes = static()
    stride: Sizes | None = static(default=None)
    padding: Padding = static(default="valid")
    _: KW_ONLY
    ceil_mode: bool = static(default=False)

    def __post_init__(self) -> None:
        window_of("kernel_size", self.kernel_size)
        check_flag("ceil_mode", self.ceil_mode)

    @property
    def window(self) -> tuple[int, ...]:
        return window_of("kernel_size", self.kernel_size)

    @property
    def axes(self) -> tuple[str, ...]:
        return axis_names(self.window)


class MaxPool(_Pool):
    """The largest entry of each window.

    The fields are as in `Conv`, but `stride` is by default the window. With `ceil_mode`, a last
    window may hang over the end.

    >>> lower(layers.MaxPool((2,)), "numpy")([[[1], [3], [6], [2]]])
    array([[[3.], [6.]]])
    """

    @shaped("batch axes channels")
    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool(
            x, self.window, stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode
        )


class AvgPool(_Pool):
    """The mean of each window.

    The fields are as in `MaxPool`. Padding counts as zeros, unless `count_padding` is false.

    >>> lower(layers.AvgPool((2,)), "numpy")([[[1], [3], [6], [2]]])
    array([[[2.], [4.]]])
    """

    count_padding: bool = static(default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("count_padding", self.count_padding)

    @shaped("batch axes channels")
    def forward(self, x: Tensor) -> Tensor:
        return ops.avg_pool(
            x,
            self.window,
            stride=self.stride,
            padding=self.padding,
            count_padding=self.count_padding,
            ceil_mode=self.ceil_mode,
        )
