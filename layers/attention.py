"""Attention over sequences, which are [..., time, n]."""

import math
from dataclasses import KW_ONLY

import numpy as np

from isolayer.layers.dense import Dense
from isolayer.layers.options import (
    check_count,
    check_divisor,
    check_flag,
    check_positive,
    check_share,
)
from isolayer.layers.precision import wide
from isolayer.spec import Buffer, Layer, SpecError, Tensor, buffer, child, init, ops, shaped, static


class KeyValueCache(Layer):
    """Stores keys and values from the slot `offset` on, and attends to all up to each query's."""

    batch: int = static()
    heads: int = static()
    key_heads: int = static()
    slots: int = static()
    depth: int = static()
    key: Buffer = buffer("batch key_heads slots depth", default=init.zeros, saved=False)
    value: Buffer = buffer("batch key_heads slots depth", default=init.zeros, saved=False)

    @shaped(
        "batch heads time depth",
        "batch key_heads time depth",
        "batch key_heads time depth",
        "int[]",
        "broadcast bool[batch heads time slots]",
    )
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, offset: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        spare = self.slots - query.shape[2]
        ops.require(
            spare >= 0, "the input is longer than the cache. Shorten it, or give more cache_slots."
        )
        fits = (offset >= 0) & (offset <= spare)
        # Or the next layer would store this one's NaN over entries that are still in use.
        start = ops.where(fits, offset, self.slots)
        keys = ops.dynamic_update_slice(self.key, key, start, axis=2)
        values = ops.dynamic_update_slice(self.value, value, start, axis=2)
        self.key.assign(keys)
        self.value.assign(values)
        heads = ops.attention(query, keys, values, mask, causal=True, offset=offset)
        return ops.where(fits, heads, math.nan)


class MultiHeadAttention(Layer):
    """Each position of `x` attends to `context`, or with no context to `x` itself.

    `mask` is true where a position may look. It broadcasts to [..., time, source]; or, if it has
    one more axis than `x`, to [..., heads, time, source]. `dropout` applies to the weights, in
    training. With fewer `key_heads`, neighbouring heads share their keys and values. `rotary` is
    the base of rotary positions, such as 10000. With `cache_slots` the layer can `decode`.

    >>> model = lower(layers.MultiHeadAttention(8, heads=2), "numpy")
    >>> model(np.ones((5, 3, 8)), context=np.ones((5, 7, 8))).shape
    (5, 3, 8)
    """

    n: int = static()
    heads: int = static()
    causal: bool = static(default=False)
    dropout: float = static(default=0.0)
    use_bias: bool = static(default=True)
    _: KW_ONLY
    key_heads: int | None = static(default=None)
    rotary: float | None = static(default=None)
    cache_slots: int = static(default=0)
    cache_batch: int = static(default=1)

    def __post_init__(self) -> None:
        check_divisor("heads", self.heads, n=self.n)
        check_flag("causal", self.causal)
        check_share("dropout", self.dropout)
        check_flag("use_bias", self.use_bias)
        if self.key_heads is not None:
            check_divisor("key_heads", self.key_heads, heads=self.heads)
        if self.rotary is not None:
            check_positive("rotary", self.rotary)
            if self._depth % 2:
                raise SpecError(
                    f"field 'rotary' turns pairs of entries, but a head has {self._depth}. "
                    "Make n / heads even."
                )
        check_count("cache_slots", self.cache_slots, least=0)
        check_count("cache_batch", self.cache_batch)
        if self.cache_slots and not self.causal:
            raise SpecError(
                "field 'cache_slots' needs causal=True, since a cache has no later positions. "
                "Give that, or leave the cache out."
            )

    @property
    def _depth(self) -> int:
        return self.n // self.heads

    def _projection(self, heads: int | None = None) -> Dense:
        n_out = (heads or self.heads) * self._depth
        return Dense(self.n, n_out, bias=init.zeros if self.use_bias else None)

    query = child(_projection)
    key = child(lambda self: self._projection(self.key_heads))
    value = child(lambda self: self._projection(self.key_heads))
    output = child(_projection)

    @child
    def cache(self) -> KeyValueCache | None:
        sizes = self.heads, self.key_heads or self.heads, self.cache_slots, self._depth
        return KeyValueCache(self.cache_batch, *sizes) if self.cache_slots else None

    def _by_head(self, x: Tensor) -> Tensor:
        return ops.moveaxis(ops.reshape(x, (*x.shape[:-1], -1, self._depth)), -2, -3)

    def _turned(self, positions: Tensor, *xs: Tensor) -> list[Tensor]:
        """Entry i turns with entry i + depth / 2, as in the Llama of transformers."""
        if self.rotary is None:
            return [*xs]
        speeds = self.rotary ** -(np.arange(0, self._depth, 2) / self._depth)
        angles = wide(positions[:, None]) * np.concatenate([-speeds, speeds])
        cos, sin = (ops.astype(wave(angles), xs[0].dtype) for wave in (ops.cos, ops.sin))
        return [x * cos + ops.roll(x, self._depth // 2, -1) * sin for x in xs]

    def _joined(self, heads: Tensor, x: Tensor) -> Tensor:
        return self.output(ops.reshape(ops.moveaxis(heads, -3, -2), x.shape))

    @shaped("... time n", "... source n", "broadcast bool[... heads? time source]")
    def forward(
        self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self._attend(x, x if context is None else context, mask)

    @shaped("... time n", "... source n", "broadcast bool[... heads? time source]")
    def _attend(self, x: Tensor, context: Tensor, mask: Tensor | None = None) -> Tensor:
        [query] = self._turned(ops.arange(x.shape[-2]), self._by_head(self.query(x)))
        [key] = self._turned(ops.arange(context.shape[-2]), self._by_head(self.key(context)))
        value = self._by_head(self.value(context))
        rate = self.dropout if self.dropout and self.training else 0
        heads = ops.attention(query, key, value, mask, causal=self.causal, dropout=rate)
        return self._joined(heads, x)

    @shaped(
        "cache_batch time n",
        "int[]",
        "broadcast bool[cache_batch heads? time cache_slots]",
        when="cache_slots",
    )
    def decode(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Self-attention for the positions from `offset` on, with the earlier ones in the cache.

        Offset 0 starts a new sequence. A call that would pass the end of the cache gives NaN, and
        stores nothing. There is no dropout.
        """
        if self.cache is None:
            raise SpecError("it has no cache to decode with. Give it cache_slots.")
        query, key = self._by_head(self.query(x)), self._by_head(self.key(x))
        query, key = self._turned(offset + ops.arange(x.shape[1]), query, key)
        return self._joined(self.cache(query, key, self._by_head(self.value(x)), offset, mask), x)
