import triton
import triton.language as tl

from isolayer import Layer, Trainable, init, ops, shaped, static, trainable
from isolayer.kernels import Launch


@ops.kernel(batched=["x"])
def rms_norm(x, weight, *, eps=1e-6):
    mean_square = ops.mean(ops.square(ops.astype(x, "float32")), -1, keepdims=True)
    return ops.astype(x * ops.rsqrt(mean_square + eps) * weight, x.dtype)


@triton.jit
def load_row(x, weight, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + eps)
    return at, inside, row * scale, scale, tl.load(weight + column, mask=inside, other=0)


@triton.jit
def forward(x, weight, y, width, eps, BLOCK: tl.constexpr):
    at, inside, unit, _, gain = load_row(x, weight, width, eps, BLOCK)
    tl.store(y + at, unit * gain, mask=inside)


@triton.jit
def backward(x, weight, dy, dx, dweight, width, eps, BLOCK: tl.constexpr):
    at, inside, unit, scale, gain = load_row(x, weight, width, eps, BLOCK)
    upstream = tl.load(dy + at, mask=inside, other=0).to(tl.float32)
    along = tl.sum(upstream * gain * unit) / width
    tl.store(dx + at, (upstream * gain - unit * along) * scale, mask=inside)
    tl.atomic_add(dweight + tl.arange(0, BLOCK), upstream * unit, mask=inside)


@rms_norm.triton
def launch(x, weight, y, *, eps):
    constants = {"width": weight.size, "eps": eps, "BLOCK": triton.next_power_of_2(weight.size)}
    return Launch(forward, x.size // weight.size, constants)


@rms_norm.triton_backward
def launch_backward(x, weight, dy, dx, dweight, *, eps):
    constants = {"width": weight.size, "eps": eps, "BLOCK": triton.next_power_of_2(weight.size)}
    return Launch(backward, x.size // weight.size, constants, zeroed=[dweight])


class RMSNorm(Layer):
    width: int = static()
    weight: Trainable = trainable("width", default=init.ones)

    @shaped("... width")
    def forward(self, x):
        return rms_norm(x, self.weight)


norm = RMSNorm(96)
