"""Our two exact int8 kernels for AVX2, on an int8 ResNet-50 with trained weights and with uniform ones."""

import functools
import math
from pathlib import Path

import networks
import numpy as np
import published_models
import tolerance
from tables import print_table, times

import convsmith as cs
from convsmith.network import steps
from convsmith.network.recipe import Recipe
from convsmith.runtime.network import made_up_inputs
from convsmith.tuning import timing

ROUNDS = 15
RULES = {
    "four instructions": -math.inf,
    "three, and corrections": math.inf,
    "each layer's choice": steps.MOST_REPEATED,
}


def row(name: str, path: Path) -> list[str]:
    """The cache knows nothing of the changed rule, so the networks are built in memory."""
    recipe, built = (
        Recipe.of(
            cs.compile_network(path, input_shapes={"x": (1, 3, 224, 224)}, target="avx2", records=False)
        ),
        [],
    )
    for most in RULES.values():
        steps.MOST_REPEATED = most
        built.append(recipe.planner().stand_in(recipe.choices))
    calls = [functools.partial(each, **made_up_inputs(each._plan)) for each in built]
    assert all(np.array_equal(call()[0], calls[0]()[0]) for call in calls)
    bursts = [functools.partial(timing.burst, timing.wall_clock(call), 0.1) for call in calls]
    first, *others = timing.in_turns(bursts, ROUNDS)
    return [name, f"{first * 1e3:.1f} ms", *(times(first / each) for each in others)]


if __name__ == "__main__":
    trained = tolerance.statically_quantized(published_models.as_onnx("ResNet-50"), tolerance.photos())
    print_table(["weights", *RULES], [row("trained", trained), row("uniform", networks.as_int8("ResNet-50"))])
