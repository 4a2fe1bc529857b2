"""Times contenders in turns, so that a busy moment slows all of them."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

_Key = TypeVar("_Key")
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25


def milliseconds(
    runs: Mapping[_Key, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[_Key, list[float]]:
    """For each run, the mean time of so many calls in each round."""
    times: dict[_Key, list[float]] = {key: [] for key in runs}
    order = list(runs)
    for _ in range(rounds):
        for key in order:
            run = runs[key]
            run()  # so that no contender pays for the caches and threads of the one before
            started = time.perf_counter()
            for _ in range(calls):
                run()
            times[key].append(1000 * (time.perf_counter() - started) / calls)
        order.reverse()
    return times


def milliseconds_for(
    runs: Mapping[_Key, Callable[[], object]], seconds: float
) -> dict[_Key, list[float]]:
    """As many rounds and calls as fill this time, after a round that compiles and is dropped."""
    turns = 1000 * seconds / sum(first for [first] in milliseconds(runs, 1).values())
    rounds = min(max(int(turns / 2), _FEWEST_ROUNDS), _MOST_ROUNDS)
    return milliseconds(runs, rounds, max(int(turns / rounds) - 1, 1))


def median_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """The spread is half the interquartile range."""
    low, median, high = statistics.quantiles(values)
    return median, (high - low) / 2


def with_spread(values: Sequence[float], digits: int) -> str:
    median, spread = median_and_spread(values)
    return f"{median:.{digits}f} ±{spread:.{digits}f}"
