"""Groups entries by their ids, in a stable order, so that a kernel's sums need no atomics.

The entries of group g are `order[starts[g] : starts[g + 1]]`. A negative id counts from the end,
and the entries whose ids are out of range come last, from `starts[count]` on.
"""
