"""One build on many simulated cores: cores.py [MODEL.onnx...]

Tasks are timed on one real core, and the runtime's own grouping and claiming are replayed (cores.c). A
phase costs 1 us for every doubling of the cores, and a claim 0.1 us. No step is faster than its
operands can pass at 400 GB/s. Caches are this core's, so nothing is charged for moving data between cores.
"""

import ctypes
import math
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tables import print_table

import convsmith as cs
from convsmith.compiler import cache
from convsmith.core.problem import operand_bytes
from convsmith.core.sizes import typical
from convsmith.network.cache import planned
from convsmith.network.recipe import Recipe
from convsmith.runtime import arrays, shim, toolchain
from convsmith.runtime.kernel import USUAL_FACTORS
from convsmith.runtime.network import made_up_inputs
from convsmith.runtime.pipeline import Pipeline

CORES, BYTES_A_SECOND, GRADIENT_BATCH = (2, 16, 64, 192), 400e9, 32
MOST_PIECES = 1 << 24  # that the cores claim in one run


class Subject(NamedTuple):
    """`seconds` returns each step's time, on the real or the simulated runtime."""

    name: str
    seconds: Callable[[bool], np.ndarray]
    bytes: np.ndarray  # that each step touches
    rounds: int


def simulator(folder: Path) -> shim.Shim:
    pool = f'-DPOOL="{Path(__file__).with_suffix(".c").absolute()}"'
    toolchain.link([shim.SOURCE.with_name("runtime.c")], folder / "cores.so", pool, "-lm", *shim.LINK_FLAGS)
    simulated = shim.Shim(folder / "cores.so")
    simulated.library.convsmith_simulated_nanoseconds.restype = ctypes.c_int64
    return simulated


def of_network(name: str, network: cs.Network, simulated: shim.Shim) -> Subject:
    recipe, inputs = Recipe.of(network), list(made_up_inputs(network._plan).values())
    plan, weights, _ = planned(recipe.model.identity, recipe.model.folder, recipe.choices, recipe.planner)
    libraries = {s.code: shim.load_library(cache.kernel_folder(s.code) / cache.LIBRARY) for s in plan.steps}
    pipelines = network._pipeline, Pipeline(plan, simulated, lambda step: libraries[step.code], weights)
    touched = [
        cache.description(cache.kernel_folder(built.code))["packed_bytes"]
        + sum(
            min(typical(view.buffer.bytes), typical(math.prod(view.shape)) * np.dtype(view.dtype).itemsize)
            for view in step.operands
        )
        for step, built in zip(recipe.planner().steps(recipe.choices), plan.steps, strict=True)
    ]

    def seconds(is_simulated: bool) -> np.ndarray:
        pipelines[is_simulated](inputs, 1, spent := np.zeros(len(touched), "int64"))
        return spent / 1e9

    return Subject(name, seconds, np.array(touched), 9)


def of_weight_gradients(name: str, network: cs.Network, simulated: shim.Shim) -> Subject:
    recipe = Recipe.of(network)
    layers = [step.problem for step in recipe.planner().steps(recipe.choices) if step.fusion]
    layers = [
        each._with(batch=GRADIENT_BATCH, direction="backward_weight", layout="channels_last")
        for each in layers
    ]
    layers = [
        each for each in layers if math.prod(each.x_shape[1:-1]) > 1
    ]  # the classifier is no convolution
    programs = {each: cs.compile(each, records=False)._module.programs["run"] for each in layers}
    x, dy, dw = (
        arrays.empty((max(sizes) // 4,), "float32")
        for sizes in zip(*map(operand_bytes, programs), strict=True)
    )
    for each in (x, dy):
        each[:] = np.random.default_rng(0).standard_normal(len(each), "float32")

    def seconds(is_simulated: bool) -> np.ndarray:
        runner, taken = simulated if is_simulated else shim.own_shim(), {}
        clock = simulated.library.convsmith_simulated_nanoseconds
        operands = list(map(arrays.address, (x, dy, USUAL_FACTORS, dw)))
        for problem, program in programs.items():
            start = clock()
            runner.run(program, operands, [GRADIENT_BATCH], cs.get_num_threads())
            taken[problem] = (clock() - start) / 1e9
        return np.array([taken[each] for each in layers])

    return Subject(name, seconds, np.array([sum(operand_bytes(each)) for each in layers]), 3)


def measure(subject: Subject, simulated: shim.Shim) -> dict[tuple[int, bool], np.ndarray]:
    """Returns each step's median time, by the number of cores and by whether they are simulated."""
    cases = [(1, False), (1, True), (2, False), *((cores, True) for cores in CORES)]
    runs, logs = (defaultdict[tuple[int, bool], list[np.ndarray]](list) for _ in range(2))

    def run(case: tuple[int, bool], log: np.ndarray, is_a_replay: bool) -> tuple[np.ndarray, np.ndarray]:
        cs.set_num_threads(case[0])
        simulated.library.convsmith_simulated_log(ctypes.c_void_p(arrays.address(log)), is_a_replay)
        return subject.seconds(case[1]), log[: simulated.library.convsmith_simulated_log(None, False)].copy()

    room = np.zeros(MOST_PIECES)
    for case in cases * subject.rounds:
        end = time.perf_counter() + 0.03
        while time.perf_counter() < end:
            seconds, log = run(case, room, False)
            runs[case].append(seconds)
            logs[case].append(log)
    for case in (each for each in cases if len(logs[each][0])):
        usual = np.median(logs[case], 0)
        # The interruptions still count, spread evenly.
        usual *= np.median(np.sum(logs[case], 1)) / usual.sum()
        runs[case] = [run(case, usual, True)[0] for _ in range(subject.rounds)]
    return {case: np.maximum(np.median(runs[case], 0), subject.bytes / BYTES_A_SECOND) for case in cases}


def report(models: dict[str, cs.Network]) -> None:
    """The first model's weight gradients are timed too."""
    with tempfile.TemporaryDirectory() as folder:
        simulated, first = simulator(Path(folder)), next(iter(models))
    subjects = [of_network(name, network, simulated) for name, network in models.items()]
    name = f"{first}'s weight gradients at batch {GRADIENT_BATCH}"
    rows = []
    for subject in [*subjects, of_weight_gradients(name, models[first], simulated)]:
        times = {case: steps.sum() for case, steps in measure(subject, simulated).items()}
        checks = (f"{times[cores, True] / times[cores, False]:.2f}" for cores in (1, 2))
        gains = (f"{times[1, False] / times[cores, True]:.1f}x" for cores in CORES[1:])
        rows.append((subject.name, f"{times[1, False] * 1e3:.1f} ms", *checks, *gains))
    header = (
        "",
        "one real core",
        "simulated over real, on 1",
        "on 2",
        *(f"{n} simulated" for n in CORES[1:]),
    )
    print_table(header, rows)


def usual_models() -> dict[str, cs.Network]:
    import networks  # these need PyTorch
    import published_models

    paths = {name: networks.as_onnx(name) for name in ("ResNet-50", "MobileNetV2")}
    paths |= {name: published_models.as_onnx(name) for name in ["Whisper-tiny's encoder"]}
    return {name: cs.compile_network(path, records=False) for name, path in paths.items()}


if __name__ == "__main__":
    report(
        {Path(path).stem: cs.compile_network(path, records=False) for path in sys.argv[1:]} or usual_models()
    )
