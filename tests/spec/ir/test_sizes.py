import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolayer.spec.ir.sizes import RELATIONS, Condition, IntArgument, Size, evaluate

A, B = Size.of(IntArgument("a")), Size.of(IntArgument("b"))
formulas = st.recursive(
    st.sampled_from(["a", "b", 0, 1, 3, 10]),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.sampled_from([1, 2, 10, -3]),
        )
    ),
    max_leaves=6,
)


def compute(formula, values):
    if isinstance(formula, tuple):
        return formula[0](compute(formula[1], values), compute(formula[2], values))
    return values.get(formula, formula)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(formulas, formulas, st.sampled_from(list(RELATIONS)), st.integers(0, 30), st.integers(0, 30))
def test_symbolic_arithmetic_and_decisions_agree_with_integers(left, right, relation, a, b):
    values = {"a": a, "b": b}
    sizes = [compute(side, {"a": A, "b": B}) for side in (left, right)]
    numbers = [compute(side, values) for side in (left, right)]
    assert [evaluate(size, lambda atom: values[atom.argument]) for size in sizes] == numbers
    assert Condition(sizes[0], relation, sizes[1]).decide() in (None, RELATIONS[relation](*numbers))


@pytest.mark.parametrize(
    "fact",
    [
        lambda: A >= 0,
        lambda: A + B == B + A,
        lambda: 3 * A // 10 <= A,
        lambda: A * B // A == B,
        lambda: A % 4 < 4,
        lambda: A * (A // (B // 2 + 1)) >= 0,
    ],
)
def test_what_always_holds_needs_no_check_at_run_time(fact):
    assert fact() is True


def test_a_quotient_with_a_minus_inside_may_be_negative():
    assert isinstance((A - 1) // (B + 1) >= 0, Condition)
    assert isinstance(A // (B - 1) >= 0, Condition)
