"""Differentiable neighbour search."""

from isolayer.layers.options import check_count
from isolayer.spec import Layer, Tensor, ops, shaped, static


class NearestNeighbors(Layer):
    """Each point's squared distances to its `k` nearest others, in order, and their indices.

    Given `among`, it searches that set instead. Gradients reach both sets through the distances.

    >>> lower(layers.NearestNeighbors(1), "numpy")([[0], [1], [5]])
    (array([[ 1.], [ 1.], [16.]]), array([[1], [0], [1]]))
    """

    k: int = static()

    def __post_init__(self) -> None:
        check_count("k", self.k)

    @shaped("... n d", "... m d")
    def forward(self, points: Tensor, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ops.nearest(points, self.k, among)
