"""Layers over a graph, whose nodes are the rows of `x` and whose edges are a list.

`edges` is int[2, n_edges], as PyTorch Geometric's `edge_index`: a row of sources over a row of
targets. A negative end counts from the last node, and an edge with an end out of range is dropped.
"""

from isolayer.layers.activation import Activation, resolve
from isolayer.layers.options import check_count, check_flag, check_share
from isolayer.spec import Layer, Tensor, Trainable, init, ops, shaped, static, trainable

_SLOPE = 0.2


def _is_loop(sources: Tensor, targets: Tensor, nodes: int) -> Tensor:
    """One end may count from the last node, and the other from the first."""
    gap = ops.abs(sources - targets)
    return (gap == 0) | (gap == nodes)


def _is_node(ends: Tensor, nodes: int) -> Tensor:
    return (ends >= -nodes) & (ends < nodes)


class GraphConv(Layer):
    """`activation(D^-1/2 A D^-1/2 x @ weight + bias)`, as PyTorch Geometric's `GCNConv`.

    `A[target, source]` is the sum of those edges' `edge_weights`, by default 1 each, and `D` holds
    the sums of its rows. With `self_loops`, each node has exactly one loop: its last in `edges`, or
    else a new one of weight 1. To pad `edges`, fill it with the number of nodes.

    >>> model = lower(layers.GraphConv(1, 1, weight=[[1]]), "numpy")
    >>> model([[2.0], [4.0], [7.0]], edges=[[0, 1], [1, 0]]).round(3)
    array([[3.], [3.], [7.]])
    """

    n_in: int = static()
    n_out: int = static()
    activation: Activation = static(default=None)
    self_loops: bool = static(default=True)
    weight: Trainable = trainable("n_in n_out", default=init.glorot)
    bias: Trainable = trainable("n_out", default=init.zeros)

    def __post_init__(self) -> None:
        resolve(self.activation)
        check_flag("self_loops", self.self_loops)

    @shaped("n_nodes n_in", "int[2 n_edges]", "n_edges")
    def forward(self, x: Tensor, edges: Tensor, edge_weights: Tensor | None = None) -> Tensor:
        nodes, sources, targets = x.shape[0], edges[0], edges[1]
        wide = (x + ops.zeros((), "float32")).dtype  # a hub's sums may be too large for float16
        weights = None if edge_weights is None else ops.astype(edge_weights, wide)
        is_kept, loops = _is_node(sources, nodes), ops.full(nodes, float(self.self_loops), wide)
        if self.self_loops:
            is_loop = _is_loop(sources, targets, nodes)
            if weights is not None:
                loops = ops.scatter(loops, ops.where(is_kept & is_loop, targets, nodes), weights)
            is_kept = is_kept & ~is_loop
        targets = ops.where(is_kept, targets, nodes)

        counted = ops.ones(targets.shape, wide) if weights is None else weights
        degrees = loops + ops.segment_sum(counted, targets, nodes)
        scale = ops.where(degrees == 0, 0, ops.rsqrt(degrees))[:, None]

        # Scaling the nodes before and after the sum spares a weight for each edge.
        scaled = (x @ self.weight) * scale
        messages = ops.take(scaled, sources, axis=0, fill=0)
        if weights is not None:
            messages = messages * weights[:, None]
        total = ops.segment_sum(messages, targets, nodes)
        if self.self_loops:
            total += scaled if weights is None else scaled * loops[:, None]
        y = ops.astype(total * scale, x.dtype)
        return resolve(self.activation)(y if self.bias is None else y + self.bias)


class GraphAttention(Layer):
    """Each node attends to the sources of its edges, as in PyTorch Geometric's `GATConv`.

    Each head maps `x` to `h`, with `n_out` features, and scores an edge as `leaky_relu(h[source] @
    source_attention + h[target] @ target_attention, 0.2)`. The heads' results stand side by side,
    or without `concat` are averaged. With `self_loops`, each node has exactly one loop. `dropout`
    applies to the attention weights, in training. To pad `edges`, fill it with the number of nodes.

    >>> model = lower(layers.GraphAttention(3, 4, heads=2), "numpy")
    >>> model(np.ones((5, 3)), edges=[[0, 1, 4], [1, 2, 2]]).shape
    (5, 8)
    """

    n_in: int = static()
    n_out: int = static()
    heads: int = static(default=1)
    concat: bool = static(default=True)
    activation: Activation = static(default=None)
    dropout: float = static(default=0.0)
    self_loops: bool = static(default=True)
    weight: Trainable = trainable("n_in heads*n_out", default=init.glorot)
    source_attention: Trainable = trainable("heads n_out", default=init.glorot)
    target_attention: Trainable = trainable("heads n_out", default=init.glorot)
    bias: Trainable = trainable("width", default=init.zeros)

    def __post_init__(self) -> None:
        check_count("heads", self.heads)
        check_flag("concat", self.concat)
        resolve(self.activation)
        check_share("dropout", self.dropout)
        check_flag("self_loops", self.self_loops)

    @property
    def width(self) -> int:
        """The features of each node in the result."""
        return self.heads * self.n_out if self.concat else self.n_out

    @shaped("n_nodes n_in", "int[2 n_edges]")
    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        nodes, sources, targets = x.shape[0], edges[0], edges[1]
        is_kept = _is_node(sources, nodes)
        if self.self_loops:
            is_kept = is_kept & ~_is_loop(sources, targets, nodes)
        targets = ops.where(is_kept, targets, nodes)
        if self.self_loops:
            every = ops.arange(nodes)
            sources, targets = ops.concat([sources, every]), ops.concat([targets, every])

        h = ops.reshape(x @ self.weight, (nodes, self.heads, self.n_out))
        # By way of the weight, the scores need no other array as large as h.
        by_head = ops.reshape(self.weight, (self.n_in, self.heads, self.n_out))
        vectors = [ops.sum(by_head * a, -1) for a in (self.source_attention, self.target_attention)]
        as_source, as_target = ops.split(x @ ops.concat(vectors, -1), 2, -1)
        scores = ops.take(as_source, sources, 0, fill=0) + ops.take(as_target, targets, 0, fill=0)
        attention = ops.segment_softmax(ops.leaky_relu(scores, _SLOPE), targets, nodes)
        if self.dropout and self.training:
            attention = ops.dropout(attention, self.dropout)
        y = ops.segment_sum(ops.take(h, sources, 0, fill=0) * attention[..., None], targets, nodes)
        y = ops.reshape(y, (nodes, self.width)) if self.concat else ops.mean(y, 1)
        return resolve(self.activation)(y if self.bias is None else y + self.bias)
