"""Times contenders in turns, so that a busy moment slows all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any


def milliseconds(
    runs: Mapping[Any, Callable[[], Any]], rounds: int, calls: int = 1
) -> dict[Any, list[float]]:
    """For each run, the mean time of so many calls in each round."""
    times: dict[Any, list[float]] = {key: [] for key in runs}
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


def with_spread(values: list[float], digits: int) -> str:
    """The median, and half the interquartile range."""
    low, median, high = statistics.quantiles(values)
    return f"{median:.{digits}f} ±{(high - low) / 2:.{digits}f}"
