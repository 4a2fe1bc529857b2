"""The spline inside one bin, in plain arithmetic that both Numba and Triton compile.

`before` and `after` are the shares of the bin's width on each side of the point. `slope` is the
bin's own, and `first` and `last` are those at its ends. There are no literals, which would make
Numba compute in float64.
"""


def curve(before, after, slope, first, last):
    """The share of the bin's height that has been risen, and the spline's slope there."""
    start, middle, end = after * after, before * after, before * before
    denominator = slope * (start + end) + (first + last) * middle
    ratio = slope / denominator
    rise = (slope * end + first * middle) / denominator
    return rise, ratio * ratio * (first * start + (slope + slope) * middle + last * end)


def pulled_back(before, after, slope, first, last, of_rise, of_log):
    """From the gradients of the rise and the log-slope, those of `before` and the three slopes."""
    start, middle, end = after * after, before * after, before * before
    twice, twice_of_log = slope + slope, of_log + of_log
    denominator = slope * (start + end) + (first + last) * middle
    of_top = of_rise / denominator
    of_denominator = -(of_top * (slope * end + first * middle) + twice_of_log) / denominator
    numerator = first * start + twice * middle + last * end
    of_numerator = of_log / numerator
    # The rise's own slope is written out, since its terms would cancel.
    bend = last * before - first * after + slope * (after - before)
    of_before = (
        of_top * slope * numerator - twice_of_log * (first + last - twice) * (after - before)
    ) / denominator + of_numerator * (bend + bend)
    of_slope = (
        of_top * end
        + of_denominator * (start + end)
        + of_numerator * (middle + middle)
        + twice_of_log / slope
    )
    of_first = (of_top + of_denominator) * middle + of_numerator * start
    return of_before, of_slope, of_first, of_denominator * middle + of_numerator * end
