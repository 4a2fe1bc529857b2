"""How large a spec may be. Real models are far below each limit; past one is usually a mistake."""

from isolayer.spec.errors import SpecError

DEEPEST_NESTING = 40  # layers inside layers
MOST_OPS_IN_A_METHOD = 50_000  # once its Python loops are unrolled
MOST_OPS_IN_A_CALL = 1_000_000  # with those of every call of a child


def too_deep() -> SpecError:
    return SpecError(
        f"its layers are nested more than {DEEPEST_NESTING} deep. If a @child makes a layer of its "
        "own class, give that recursion an end; and put layers that run in turn in one Sequential."
    )


def check_size(own: int, with_calls: int) -> None:
    if own > MOST_OPS_IN_A_METHOD:
        raise SpecError(
            f"it unrolls to more than {MOST_OPS_IN_A_METHOD:,} ops. Use ops.scan in place of a "
            "long Python loop, or one op on whole arrays."
        )
    if with_calls > MOST_OPS_IN_A_CALL:
        raise SpecError(
            f"one call would run more than {MOST_OPS_IN_A_CALL:,} ops, counting each call of a "
            "child. Use ops.scan in place of a long Python loop, or call shared layers less often."
        )
