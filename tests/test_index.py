"""The index algebra against plain integers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from convsmith.core import index as ix
from convsmith.targets.cpu.scope import Scope

EXTENTS = {1: 5, 2: 4, 3: 6}
POINTS = [
    dict(zip(EXTENTS, point, strict=True)) for point in itertools.product(*map(range, EXTENTS.values()))
]

# Each drawn expression is a pair: its Index, and its value at every point.
leaves = st.one_of(
    st.integers(-9, 9).map(lambda c: (ix.constant(c), [c] * len(POINTS))),
    st.sampled_from(list(EXTENTS)).map(lambda d: (ix.variable(d, EXTENTS[d]), [p[d] for p in POINTS])),
)


def compound(inner):
    divisors, factors = st.sampled_from([1, 2, 3, 4, 6, 12]), st.sampled_from([-6, -2, -1, 1, 2, 3, 4, 6])
    return st.one_of(
        st.builds(
            lambda a, b, k: (a[0].plus(b[0], k), [x + k * y for x, y in zip(a[1], b[1], strict=True)]),
            inner,
            inner,
            factors,
        ),
        st.builds(lambda a, d: (ix.quotient(a[0], d), [x // d for x in a[1]]), inner, divisors),
        st.builds(lambda a, d: (ix.remainder(a[0], d), [x % d for x in a[1]]), inner, divisors),
        st.builds(lambda a, b: (ix.product(a[0], b[0]), list(map(int.__mul__, a[1], b[1]))), inner, inner),
        st.builds(lambda a, b: (ix.minimum(a[0], b[0]), list(map(min, a[1], b[1]))), inner, inner),
    )


expressions = st.recursive(leaves, compound, max_leaves=8)


def evaluate(index):
    return [ix.substitute(index, {d: ix.constant(v) for d, v in point.items()}).constant for point in POINTS]


@settings(max_examples=400)
@given(expressions)
def test_values_bounds_and_conditions(expression):
    index, values = expression
    assert evaluate(index) == values
    assert ix.bounds(index)[0] <= min(values) <= max(values) <= ix.bounds(index)[1]
    assert [v >= 0 for v in evaluate(ix.without_outer_division(index))] == [v >= 0 for v in values]
    if most := ix.at_most(index, 1):
        assert most.depth <= 1 and all(map(int.__le__, values, evaluate(most)))


@settings(max_examples=200)
@given(expressions, st.integers(-3, 3), st.integers(-9, 9))
def test_what_a_fact_decides_is_true(expression, factor, shift):
    fact, values = expression
    if fact.terms and max(values) >= 0:
        verdict = Scope({}, {}).assuming(fact).decide(fact.times(factor).shifted(shift))
        assert verdict is None or {v * factor + shift >= 0 for v in values if v >= 0} == {verdict}


def test_unravelled_position_cancels_back():
    flat = ix.variable(1, 1000)
    plane, row = ix.quotient(ix.quotient(flat, 7), 5), ix.remainder(ix.quotient(flat, 7), 5)
    assert ix.remainder(flat, 7).plus(row, 7).plus(plane, 35) == flat
