"""A Fourier neural operator on a grid of any size (Li et al., 2021)."""

from isolayer import Layer, Tensor, Trainable, child, init, layers, ops, shaped, static, trainable


class SpectralConv(Layer):
    """Mixes the channels of the lowest frequencies, and drops the others."""

    n: int = static()
    modes: int = static()
    real: Trainable = trainable("2*modes modes n n", default=init.uniform(0, "scale"))
    imag: Trainable = trainable("2*modes modes n n", default=init.uniform(0, "scale"))

    @property
    def scale(self) -> float:
        return 1 / self.n**2

    @shaped("batch height width n")
    def forward(self, x: Tensor) -> Tensor:
        (batch, height, width, n), m = x.shape, self.modes
        spectrum = ops.fft.rfftn(x, axes=(1, 2))[:, :, :m]
        low = ops.concat([spectrum[:, :m], spectrum[:, -m:]], axis=1)
        mixed = ops.einsum("bxyi,xyio->bxyo", low, ops.complex(self.real, self.imag))
        high = ops.zeros((batch, height - 2 * m, m, n))
        kept = ops.concat([mixed[:, :m], high, mixed[:, m:]], axis=1)
        return ops.fft.irfftn(kept, (height, width), axes=(1, 2))


class FourierOperator(Layer):
    n_in: int = static()
    n_out: int = static()
    n: int = static(default=32)
    modes: int = static(default=12)
    depth: int = static(default=4)

    @child
    def lift(self) -> Layer:
        return layers.Dense(self.n_in, self.n)

    @child
    def spectral(self) -> list[Layer]:
        return [SpectralConv(self.n, self.modes) for _ in range(self.depth)]

    @child
    def local(self) -> list[Layer]:
        return [layers.Dense(self.n, self.n) for _ in range(self.depth)]

    @child
    def project(self) -> Layer:
        return layers.MLP([self.n, 4 * self.n, self.n_out], "gelu")

    @shaped("batch height width n_in")
    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = ops.gelu(spectral(x) + local(x))
        return self.project(x)


operator = FourierOperator(3, 1, n=4, modes=2, depth=2)
