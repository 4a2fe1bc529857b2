"""One step of Glow (Kingma and Dhariwal, 2018): an invertible map of images."""

from isolayer import Layer, Tensor, Trainable, child, init, layers, ops, shaped, static, trainable


class GlowStep(Layer):
    """Actnorm, an invertible 1 x 1 convolution and an affine coupling."""

    n: int = static()
    hidden: int = static(default=512)
    shift: Trainable = trainable("n", default=init.zeros)
    log_scale: Trainable = trainable("n", default=init.zeros)
    weight: Trainable = trainable("n n", default=init.orthogonal())

    @child
    def net(self) -> Layer:
        first = layers.Conv(self.n // 2, self.hidden, 3, padding=1, activation="relu")
        second = layers.Conv(self.hidden, self.hidden, 1, activation="relu")
        last = layers.Conv(self.hidden, self.n, 3, padding=1, weight=init.zeros)
        return layers.Sequential([first, second, last])

    def _coupling(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        logit, offset = ops.split(self.net(kept), 2, axis=-1)
        return ops.log_sigmoid(logit + 2), offset

    @shaped("batch height width n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latent image, and the log-determinant for each sample."""
        x = ((x + self.shift) * ops.exp(self.log_scale)) @ self.weight
        per_pixel = self.log_scale.sum() + ops.linalg.slogdet(self.weight).logabsdet
        kept, changed = ops.split(x, 2, axis=-1)
        log_gain, offset = self._coupling(kept)
        z = ops.concat([kept, (changed + offset) * ops.exp(log_gain)], axis=-1)
        return z, x.shape[1] * x.shape[2] * per_pixel + log_gain.sum((1, 2, 3))

    @shaped("batch height width n")
    def inverse(self, z: Tensor) -> Tensor:
        kept, changed = ops.split(z, 2, axis=-1)
        log_gain, offset = self._coupling(kept)
        x = ops.concat([kept, changed * ops.exp(-log_gain) - offset], axis=-1)
        return x @ ops.linalg.inv(self.weight) * ops.exp(-self.log_scale) - self.shift


step = GlowStep(4, hidden=8)
