"""A layer with buffers that are not saved."""

from isolayer import Buffer, Layer, Trainable, buffer, init, shaped, static, trainable


class Echo(Layer):
    """Adds its previous input to this one."""

    n: int = static()
    gain: Trainable = trainable("n", default=init.normal(1.0))
    previous: Buffer = buffer("n", default=init.uniform(1, 2), saved=False)
    calls: Buffer = buffer("", dtype=int, default=5, saved=False)

    @shaped("n")
    def forward(self, x):
        y = self.gain * x + self.previous
        self.previous.assign(x)
        self.calls.assign(self.calls + 1)
        return y
