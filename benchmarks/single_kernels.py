"""Single kernels beside oneDNN: a sample of each network's layers, and the suites."""

import argparse
import random
from collections.abc import Iterable
from pathlib import Path

import networks
from tables import note, print_summary, print_table, times

import convsmith as cs
from convsmith.bench.compare import Comparison, compare
from convsmith.bench.plot import plot
from convsmith.compiler.request import make_request
from convsmith.sources.reading import read_sources

PEER, ROUNDS, SLOWEST = "onednn", 7, 4
FLOAT_LAYERS, INT8_LAYERS = 6, 12  # of each network
WORKLOADS = Path(__file__).with_name("workloads")
SUITES = ("depthwise", "dense", "conv3d", "int8", "backward", "awkward")


def problems_in(source: Path) -> list[cs.Problem]:
    return list(read_sources([str(source)], {"layout": "channels_last"}).counts)


def sample(models: Iterable[Path], count: int) -> list[cs.Problem]:
    """Without their activations, which the peer doesn't run."""
    layers = []
    for model in models:
        found = problems_in(model)
        for each in random.Random(0).sample(found, min(count, len(found))):
            words = [word for word in str(each).split() if not word.startswith("--activation")]
            layers.append(cs.Problem.parse(" ".join(words)))
    return list(dict.fromkeys(layers))


def measured(problems: list[cs.Problem]) -> list[Comparison]:
    results = []
    for each in compare([make_request(problem, "host") for problem in problems], [PEER], ROUNDS):
        note(times(lead(each)), each.algorithm, each.problem)
        results.append(each)
    return results


def lead(result: Comparison) -> float:
    if (ratio := result.speedup(PEER)) is None:
        raise SystemExit(f"no fair comparison: {result.peer_errors or 'the machine is busy'}")
    return ratio


def row(result: Comparison) -> list[str]:
    words = (word for word in str(result.problem).split() if not word.startswith("--layout"))
    return [f"`{' '.join(words)}`", f"`{result.algorithm}`", times(lead(result))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to draw the float32 layers")
    path = parser.parse_args().plot
    layers = measured(sample(map(networks.as_onnx, networks.NETWORKS), FLOAT_LAYERS))
    results = {
        "their float32 layers, over oneDNN": layers,
        "their int8 layers": measured(sample(map(networks.as_int8, networks.QUANTIZED), INT8_LAYERS)),
        **{f"`{suite}.txt`": measured(problems_in(WORKLOADS / f"{suite}.txt")) for suite in SUITES},
    }
    print_summary("problems", {name: list(map(lead, each)) for name, each in results.items()})
    slowest = sorted((each for group in results.values() for each in group), key=lead)[:SLOWEST]
    print_table(["the slowest of them", "algorithm", "over oneDNN"], map(row, slowest))
    if path:
        plot(sorted(layers, key=lead), [PEER], path)
