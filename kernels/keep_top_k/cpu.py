"""Top-k in Numba: a search for the threshold, in which each step counts a whole row.

Every pass over a row is a loop without branches, which LLVM vectorises. Numba widens integer
arithmetic to 64 bits, so results are narrowed again to keep more lanes.
"""

import math
from typing import Any

import numba
import numpy as np

from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.machinery.numba_tools import compiled
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

SAMPLE = 1024
_SAMPLED_FROM = 16 * SAMPLE  # narrower rows start from the threshold of the row before
_TIE_BLOCK = 256

_inlined = numba.njit(inline="always", error_model="numpy")


@_inlined
def _fill_keys(bits: Array, keys: Array, infinity: int, magnitude: bool) -> None:
    narrow = keys.dtype.type
    unsigned = narrow(np.iinfo(bits.dtype).max)
    nan = narrow(infinity + 1)
    for i in range(len(bits)):
        size = min(narrow(bits[i] & unsigned), nan)
        keys[i] = narrow(-size) if (bits[i] < 0) & (size != nan) & (not magnitude) else size


@_inlined
def _count_reaching(keys: Array, threshold: int) -> Any:
    threshold = keys.dtype.type(threshold)
    if len(keys) >= 2**31:
        return np.count_nonzero(keys >= threshold)
    count = np.int32(0)
    for i in range(len(keys)):
        count = np.int32(count + (keys[i] >= threshold))
    return np.int64(count)


@_inlined
def _tighten(keys: Array, low: int, high: int) -> tuple[Any, Any]:
    """The least and the greatest key from `low` to `high`."""
    low, high = keys.dtype.type(low), keys.dtype.type(high)
    least, greatest = high, low
    for i in range(len(keys)):
        least = min(least, keys[i] if keys[i] >= low else high)
        greatest = max(greatest, keys[i] if keys[i] <= high else low)
    return np.int64(least), np.int64(greatest)


@_inlined
def _search(keys: Array, k: int, guess: int, infinity: int) -> tuple[Any, Any]:
    """A threshold that exactly k keys reach, and -1; or the kth key, and how many are above it.

    It strides away from the guess until the answer is bracketed, and then interpolates.
    """
    low, high = -np.int64(infinity), np.int64(infinity) + 1
    reach, above = len(keys), 0  # keys that reach `low`, and that are above `high`
    stride = (infinity & -infinity) >> 3  # an eighth of the way to the next power of two
    trial = np.int64(guess)
    rose = fell = False
    idle = steps = 0
    while low < high:
        trial = min(max(trial, low + 1), high)
        count = _count_reaching(keys, trial)
        if count == k:
            return trial, -1
        idle = idle + 1 if (count == reach) | (count == above) else 0
        if count > k:
            low, reach, rose = trial, count, True
        else:
            high, above, fell = trial - 1, count, True
        if idle == 2:  # ties, or a gap in the keys
            low, high = _tighten(keys, low, high)
            rose = fell = True
            idle = 0
        half = (high >> 1) - (low >> 1)
        steps += 1
        if not (rose and fell) and stride < half >> 1:
            trial = low + stride if rose else high - stride
            stride *= 2
        elif steps % 4:
            halfway = np.int64(half * ((reach - k) / (reach - above)))
            trial = low + halfway + halfway  # the whole span can overflow
        else:  # bounds the work when interpolation misleads
            trial = low + half
    return low, above


@_inlined
def _end_of_ties(keys: Array, threshold: int, room: Any) -> int:
    """The index after the first `room` keys that equal the threshold."""
    threshold = keys.dtype.type(threshold)
    end = 0
    while end + _TIE_BLOCK < len(keys):
        block = keys[end : end + _TIE_BLOCK]
        ties = np.int32(0)
        for i in range(len(block)):
            ties = np.int32(ties + (block[i] == threshold))
        if ties >= room:
            break
        room -= ties
        end += _TIE_BLOCK
    while room:
        room -= keys[end] == threshold
        end += 1
    return end


@_inlined
def _write(bits: Array, keys: Array, threshold: int, result: Array, kept: Array) -> None:
    threshold, zero = keys.dtype.type(threshold), bits.dtype.type(0)
    for i in range(len(keys)):
        value = bits[i]
        keep = keys[i] >= threshold
        result[i] = value if keep else zero
        kept[i] = keep


@_inlined
def select(
    bits: Array,
    keys: Array,
    sample: Array,
    k: int,
    guess: int,
    infinity: int,
    magnitude: bool,
) -> tuple[int, int]:
    """Fills a row's keys. Those are kept that pass a threshold, or that reach it before an end."""
    width = len(bits)
    _fill_keys(bits, keys, infinity, magnitude)
    # With so few kept that the sample would hold none, the row before is the better guess.
    if width >= _SAMPLED_FROM and k * SAMPLE >= 8 * width:
        stride = (width // SAMPLE - 1) | 1  # odd, so as not to land on one channel
        for i in range(SAMPLE):
            sample[i] = keys[i * stride]
        guess, _ = _search(sample, 1 + k * (SAMPLE - 1) // width, guess, infinity)
    threshold, above = _search(keys, k, guess, infinity)
    return threshold, width if above < 0 else _end_of_ties(keys, threshold, k - above)


@compiled
def _rows(bits: Array, result: Array, kept: Array, k: int, infinity: int, magnitude: bool) -> None:
    rows, width = bits.shape
    keys, sample = np.empty(width, bits.dtype), np.empty(SAMPLE, bits.dtype)
    threshold = np.int64(0)
    for row in range(rows):
        threshold, end = select(bits[row], keys, sample, k, threshold, infinity, magnitude)
        _write(bits[row], keys[:end], threshold, result[row], kept[row])
        if end < width:
            _write(bits[row, end:], keys[end:], threshold + 1, result[row, end:], kept[row, end:])


def run(x: Array, result: Array, kept: Array, k: int, by: str, threads: Threads) -> None:
    # A TensorFlow graph may run this before its own check of k, and Numba checks no index.
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"k is above the number of entries to rank, or negative: k={k}")
    if k == 0:
        result[...], kept[...] = 0, False
        return
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    bits, result = (array.reshape(shape).view(f"i{x.itemsize}") for array in (x, result))
    kept = kept.reshape(shape).view(np.uint8)
    infinity = INFINITY_BITS[x.dtype.name]

    def work(rows: slice) -> None:
        _rows(bits[rows], result[rows], kept[rows], k, infinity, by == "magnitude")

    threads.for_rows(work, *shape)
