"""The algebra of sizes, beside Python's integers."""

import itertools
import operator
import random

import pytest

from convsmith.core.sizes import NeedsNumberError, Size, Symbols, agree, bounds, larger, smaller
from convsmith.graph.views import python_slice

POINTS = list(itertools.product([1, 2, 3, 7, 12, 31], repeat=2))
WITH_A_NUMBER = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, smaller, larger]


def at(size, point):
    return size.at([1, *point]) if isinstance(size, Size) else size


@pytest.fixture
def symbols():
    return Symbols()


@pytest.mark.parametrize("seed", range(100))
def test_a_drawn_formula_has_its_values_and_keeps_its_bounds(seed, symbols):
    rng = random.Random(seed)
    formulas = [(symbols.named(name, 9), [point[i] for point in POINTS]) for i, name in enumerate("hw")]
    for _ in range(6):
        function, (a, firsts), (b, seconds) = rng.choice(WITH_A_NUMBER), *rng.choices(formulas, k=2)
        if function in (operator.floordiv, operator.mod, operator.mul) or rng.random() < 0.5:
            b = rng.randint(1, 8)
            seconds = [b] * len(POINTS)
        formulas.append((function(a, b), list(map(function, firsts, seconds))))
    for size, values in formulas:
        assert [at(size, point) for point in POINTS] == values
        assert bounds(size)[0] <= min(values) and max(values) <= bounds(size)[1]


def test_a_product_is_taken_apart_again(symbols):
    h, w = symbols.named("h", 9), symbols.named("w", 9)
    assert (h + 1) // 2 * w * 12 // (w * 3) == (h + 1) // 2 * 4
    assert -(-h // 4) == (h + 3) // 4


def test_a_comparison_is_proved_or_recorded_or_refused(symbols):
    h, conditions = symbols.named("h", 9), {}
    assert h >= 1 and h % 4 < 4 and agree(2 * h, h + h)
    with pytest.raises(NeedsNumberError):
        assert h > 4
    with symbols.recording(conditions):
        assert h > 4 and not h > 20
    assert [[at(each.surplus, [n]) >= 0 for each in conditions.values()] for n in (4, 5, 20, 21)] == [
        [False, True],
        *[[True, True]] * 2,
        [True, False],
    ]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_is_pythons_wherever_its_conditions_hold(step, symbols):
    size, checked = symbols.named("h", 9), 0
    for start, end in itertools.product([-7, -1, 0, 2, 2**62], [-(2**62), -8, -2, 1, 5, 2**62]):
        with symbols.recording(conditions := {}):
            run = python_slice(size, start, end, step)
        for n in (n for n in range(1, 14) if all(at(each.surplus, [n]) >= 0 for each in conditions.values())):
            wanted = range(n)[max(start, -n) : end : step]  # ONNX clamps a start that lies before the axis
            assert [at(run.start, [n]) + i * step for i in range(at(run.length, [n]))] == list(wanted)
            checked += 1
    assert checked > 250
