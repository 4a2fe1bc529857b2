"""Attention for the frameworks whose own call holds every score: whole, or a tile at a time.

A tile is the scores of a block of queries and a block of keys. The forward pass keeps a running
softmax, the backward pass computes each tile again, and both skip the tiles that `causal` hides.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MOST_SCORES = 2**20  # that one head computes whole
MOST_SLOTS = 512  # of a cache that is read whole
BLOCK = 256
MOST_IN_A_STEP = 16  # queries


class Tools(NamedTuple):
    """One framework's functions. Reductions are over the last axis, and keep it."""

    shape: Callable[..., Any]
    reshape: Callable[..., Any]
    moveaxis: Callable[..., Any]
    concat: Callable[..., Any]
    arange: Callable[..., Any]
    cast: Callable[..., Any]
    wide: Callable[..., Any]
    where: Callable[..., Any]
    exp: Callable[..., Any]
    maximum: Callable[..., Any]
    minimum: Callable[..., Any]
    max: Callable[..., Any]
    sum: Callable[..., Any]
    any: Callable[..., Any]  # (x, axis=-1)
    softmax: Callable[..., Any]
    matmul: Callable[..., Any]  # (a, b, transpose_a, transpose_b)
    sum_like: Callable[..., Any]  # (x, like): undoes the broadcasting of `like`
    window: Callable[..., Any]  # (x, start, size, axis), where only `size` need be known
    loop: Callable[..., Any]  # (count, step, state), with `step(index, state)`
    blanks: Callable[..., Any]  # (count, like): a stack of zeros
    add_at: Callable[..., Any]  # (stack, index, x)
    stacked: Callable[..., Any]  # a stack as one array


class Operands(NamedTuple):
    query: Any  # scaled
    key: Any
    value: Any
    mask: Any  # None, or with two axes or more
    offset: Any  # None if it is not causal


def is_long(time: int, source: int) -> bool:
    return time * source > MOST_SCORES


def block_size() -> int:
    return BLOCK


def rows_at_once(source: int, is_fused: bool) -> int:
    """For a framework's own call. A fused one holds a mask, but no scores for each head."""
    return max((4 if is_fused else 1) * MOST_SCORES // max(source, 1), BLOCK // 4, 1)


def is_large_cache(source: int) -> bool:
    return source > MOST_SLOTS


def is_step(time: object, source: object) -> bool:
    """Whether a copy of the keys and values would be a large part of the work."""
    return isinstance(time, int) and isinstance(source, int) and time <= MOST_IN_A_STEP < source


def _by_group(tools: Tools, x: Any, shared: Any) -> Any:
    """The heads of each group as rows of one matrix, so that `shared` need not be copied."""
    *batch, heads, time, depth = tools.shape(x)
    groups = tools.shape(shared)[-3]
    size = heads // (groups + 1 // (groups + 1))  # there may be no heads at all
    return tools.reshape(x, (*batch, groups, size * time, depth))


def _product(tools: Tools, x: Any, shared: Any, grouped: bool, transpose: bool = False) -> Any:
    if not grouped:
        return tools.matmul(x, shared, False, transpose)
    y = tools.matmul(_by_group(tools, x, shared), shared, False, transpose)
    *batch, _, _, width = tools.shape(y)
    return tools.reshape(y, (*batch, *tools.shape(x)[-3:-1], width))


def _masked(tools: Tools, mask: Any, allowed: Any) -> tuple[Any, Any]:
    """What a float mask adds to the scores, and where a query may look. None is everywhere."""
    bias = None
    if mask is None:
        return bias, allowed
    if mask.dtype != bool:
        is_open = mask > -math.inf
        bias, mask = tools.wide(tools.where(is_open, mask, 0)), is_open
    return bias, mask if allowed is None else allowed & mask


def _cleared(tools: Tools, allowed: Any, query: Any, shared: list[Any], grouped: bool) -> list[Any]:
    """Keys and values with zeros for those that no query sees, since 0 times NaN is NaN."""
    seen = tools.any(allowed, -2)
    if grouped and len(seen.shape) > 2 and seen.shape[-3] != 1:
        seen = seen & (tools.arange(tools.shape(query)[-3])[:, None, None] >= 0)
        by_group = [tools.any(_by_group(tools, seen, x), -2) for x in shared]
        columns = [tools.moveaxis(each, -1, -2) for each in by_group]
    else:
        columns = [tools.moveaxis(seen, -1, -2)] * len(shared)
    return [tools.where(column, x, 0) for column, x in zip(columns, shared, strict=True)]


def may_hide_keys(given: Operands) -> bool:
    """Whether there may be a key that no query sees."""
    query, key, _, mask, offset = given
    if mask is not None or offset is None:
        return mask is not None
    numbers = offset, query.shape[-2], key.shape[-2]
    return not all(isinstance(x, int) for x in numbers) or offset + numbers[1] < numbers[2]


def attend_whole(tools: Tools, given: Operands, grouped: bool, clears: bool = True) -> Any:
    """Without `clears` it copies no keys or values, and only a finite result can be trusted."""
    (query, key, value, mask, offset), allowed = given, None
    if offset is not None:
        time, source = tools.shape(query)[-2], tools.shape(key)[-2]
        keys, queries = tools.arange(source), tools.arange(time)[:, None]
        is_zero = isinstance(offset, int) and offset == 0
        allowed = keys <= queries if is_zero else keys - queries <= offset  # a sum could overflow
    bias, allowed = _masked(tools, mask, allowed)
    if clears and may_hide_keys(given):
        key, value = _cleared(tools, allowed, query, [key, value], grouped)
    scores, sees_any = tools.wide(_product(tools, query, key, grouped, transpose=True)), None
    scores = scores if bias is None else scores + bias
    if mask is not None or not (offset is None or (isinstance(offset, int) and offset >= 0)):
        sees_any = tools.any(allowed)
        allowed = allowed | ~sees_any  # a row of only -inf would be NaN, in the gradients too
    weights = tools.softmax(scores if allowed is None else tools.where(allowed, scores, -math.inf))
    y = _product(tools, tools.cast(weights, value.dtype), value, grouped)
    return y if sees_any is None else tools.where(sees_any, y, 0)


class _Blocks:
    """An axis in blocks of one size. The last may begin inside the one before it."""

    def __init__(self, tools: Tools, length: int, most: int) -> None:
        self.tools, self.length, self.count = tools, length, -(-length // most)
        self.size = -(-length // self.count)
        self.overlap = self.count * self.size - length

    def start(self, at: Any) -> Any:
        first = at * self.size
        return self.tools.minimum(first, self.length - self.size) if self.overlap else first

    def places(self, at: Any) -> Any:
        return self.start(at) + self.tools.arange(self.size)

    def is_new(self, at: Any) -> Any:
        return self.places(at) >= at * self.size

    def of(self, x: Any, at: Any, axis: int = -2) -> Any:
        if self.count == 1 or x.shape[axis] == 1:
            return x
        return self.tools.window(x, self.start(at), self.size, axis)

    def joined(self, stack: Any, axis: int = -2) -> Any:
        tools = self.tools
        count, *sizes = tools.shape(stack)
        sizes[axis] *= count
        x = tools.reshape(tools.moveaxis(stack, 0, axis - 1), sizes)
        if count == 1 or not self.overlap:
            return x
        last = (count - 1) * self.size
        rest = tools.window(x, last + self.overlap, self.size - self.overlap, axis)
        return tools.concat([tools.window(x, 0, last, axis), rest], axis)


class Tiles:
    """Both lengths must be known, and not 0. Each tile is computed in at least float32."""

    def __init__(self, tools: Tools, given: Operands, grouped: bool, block: int) -> None:
        self._tools, self._given, self._grouped = tools, given, grouped
        self._queries = _Blocks(tools, given.query.shape[-2], block)
        self._keys = _Blocks(tools, given.key.shape[-2], block)
        self._reach, self._clears = given.offset, may_hide_keys(given)
        if len(getattr(given.offset, "shape", ())):
            self._reach = tools.max(tools.reshape(given.offset, (-1,)))[0]

    def _times(self, x: Any, shared: Any, transpose: bool = False) -> Any:
        return _product(self._tools, x, shared, self._grouped, transpose)

    def _gradient_of(self, shared: Any, x: Any, cotangent: Any) -> Any:
        """In `self._times(x, shared)`."""
        tools = self._tools
        if self._grouped:
            x, cotangent = _by_group(tools, x, shared), _by_group(tools, cotangent, shared)
        return tools.sum_like(tools.matmul(x, cotangent, True, False), shared)

    def _blocks_seen(self, row: Any) -> Any:
        if self._reach is None:
            return self._keys.count
        end = self._tools.minimum(self._reach, self._keys.length) + self._queries.start(row)
        count = (end + self._queries.size - 1) // self._keys.size + 1
        return self._tools.minimum(count, self._keys.count)

    def _query(self, row: Any) -> Any:
        return self._tools.wide(self._queries.of(self._given.query, row))

    def _key_and_value(self, column: Any) -> list[Any]:
        return [self._tools.wide(self._keys.of(x, column)) for x in self._given[1:3]]

    def _mask(self, row: Any, column: Any) -> Any:
        mask = self._given.mask
        return None if mask is None else self._keys.of(self._queries.of(mask, row), column, -1)

    def _tile(self, query: Any, row: Any, column: Any) -> list[Any]:
        """Its scores, keys and values."""
        tools, keys, offset = self._tools, self._keys, self._given.offset
        allowed = keys.is_new(column) if keys.overlap else None
        if offset is not None:
            earlier = keys.places(column) - self._queries.places(row)[:, None] <= offset
            allowed = earlier if allowed is None else allowed & earlier
        bias, allowed = _masked(tools, self._mask(row, column), allowed)
        key, value = self._key_and_value(column)
        if self._clears:
            key, value = _cleared(tools, allowed, query, [key, value], self._grouped)
        scores = self._times(query, key, transpose=True)
        scores = scores if bias is None else scores + bias
        return [scores if allowed is None else tools.where(allowed, scores, -math.inf), key, value]

    def _before_any_key(self) -> list[Any]:
        """Zeros in the shapes of a block's results."""
        tools = self._tools
        key, value = (tools.wide(tools.window(x, 0, 0, -2)) for x in self._given[1:3])
        scores = self._times(self._query(0), key, transpose=True)
        return [self._times(scores, value), tools.sum(scores), tools.sum(scores)]

    def forward(self) -> list[Any]:
        """The result; and for each query, what is taken off its scores, and their exps' sum."""
        tools, blank = self._tools, self._before_any_key()

        def finite(peak: Any) -> Any:
            return tools.where(peak > -math.inf, peak, 0)

        def results_of(row: Any) -> list[Any]:
            query = self._query(row)

            def take_in(column: Any, state: Sequence[Any]) -> list[Any]:
                (y, peak, total), (scores, _, value) = state, self._tile(query, row, column)
                new_peak = tools.maximum(peak, tools.max(scores))
                shift = finite(new_peak)
                weights, fade = tools.exp(scores - shift), tools.exp(peak - shift)
                y = y * fade + self._times(weights, value)
                return [y, new_peak, total * fade + tools.sum(weights)]

            start = [blank[0], blank[1] - math.inf, blank[2]]
            y, peak, total = tools.loop(self._blocks_seen(row), take_in, start)
            is_blind = total <= 0
            total = tools.where(is_blind, 1, total)
            return [tools.where(is_blind, 0, y / total), finite(peak), total]

        def add_row(row: Any, stacks: Sequence[Any]) -> list[Any]:
            pairs = zip(stacks, results_of(row), strict=True)
            return [tools.add_at(stack, row, x) for stack, x in pairs]

        count = self._queries.count
        if count == 1:
            return results_of(0)
        stacks = tools.loop(count, add_row, [tools.blanks(count, x) for x in blank])
        return [self._queries.joined(tools.stacked(stack)) for stack in stacks]

    def backward(self, results: Sequence[Any], cotangent: Any, of_mask: bool) -> list[Any]:
        """The gradients of the query, key and value, and perhaps of the mask."""
        tools, queries, keys = self._tools, self._queries, self._keys
        blocks = [self._query(0), *self._key_and_value(0)]
        counts = [queries.count, keys.count, keys.count]
        if of_mask:
            time, source = self._given.mask.shape[-2:]
            rows, columns = (queries.count if time > 1 else 1), (keys.count if source > 1 else 1)
            blocks, counts = [*blocks, tools.wide(self._mask(0, 0))], [*counts, rows * columns]

        def add_row(row: Any, stacks: Sequence[Any]) -> list[Any]:
            query, (y, shift, total) = self._query(row), (queries.of(x, row) for x in results)
            d_y = tools.wide(queries.of(cotangent, row)) / total
            if queries.overlap:
                d_y = tools.where(queries.is_new(row)[:, None], d_y, 0)
            mean = tools.sum(d_y * y)

            def add_tile(column: Any, state: Sequence[Any]) -> list[Any]:
                d_query, d_key, d_value, *d_mask = state
                scores, key, value = self._tile(query, row, column)
                weights = tools.exp(scores - shift)
                d_scores = weights * (self._times(d_y, value, transpose=True) - mean)
                if of_mask:
                    at = column % columns * rows + row % rows
                    d_mask = [tools.add_at(d_mask[0], at, tools.sum_like(d_scores, blocks[3]))]
                return [
                    d_query + tools.sum_like(self._times(d_scores, key), query),
                    tools.add_at(d_key, column, self._gradient_of(key, d_scores, query)),
                    tools.add_at(d_value, column, self._gradient_of(value, weights, d_y)),
                    *d_mask,
                ]

            start = [tools.blanks(1, query)[0], *stacks[1:]]
            d_query, *others = tools.loop(self._blocks_seen(row), add_tile, start)
            return [tools.add_at(stacks[0], row, d_query), *others]

        stacks = tools.loop(queries.count, add_row, [*map(tools.blanks, counts, blocks)])
        d_query, d_key, d_value, *d_mask = map(tools.stacked, stacks)
        found = [queries.joined(d_query), keys.joined(d_key), keys.joined(d_value)]
        if of_mask:
            grid = tools.reshape(d_mask[0], (columns, rows, *tools.shape(blocks[3])))
            found.append(queries.joined(keys.joined(grid, -1)))
        return [tools.cast(g, x.dtype) for g, x in zip(found, self._given, strict=False)]
