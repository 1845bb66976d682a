"""One build of a model with symbolic sizes, on ten sizes, beside peers that are set up anew for each."""

import argparse
import random
import statistics

import convsmith as cs
from convsmith.bench.networks import compare
from convsmith.network.recipe import Recipe

SIZES, ROUNDS = 10, 5

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "shape", help="the typical one, such as 1x3x416x416; the sizes are half to 1.5 times its"
    )
    parser.add_argument("--multiple", type=int, default=1, help="that the model needs its sizes to be")
    args, rng, ratios = parser.parse_args(), random.Random(0), []
    typical = tuple(map(int, args.shape.split("x")))
    network = cs.compile_network(args.model, input_shapes={"": typical}, any_size=True, records=False)
    for _ in range(SIZES):
        sizes = (round(size * rng.uniform(0.5, 1.5) / args.multiple) * args.multiple for size in typical[2:])
        shapes = {next(iter(network.inputs)): (*typical[:2], *sizes)}
        result = compare(Recipe.of(network), ("onnxruntime", "openvino"), ROUNDS, shapes)
        ratios.append(min(result.peer_seconds.values()) / result.seconds)
        print(f"{ratios[-1]:.2f}x {result.seconds * 1e3:7.2f} ms", *shapes.values(), flush=True)
    print(f"{statistics.geometric_mean(ratios):.2f}x the faster peer, worst {min(ratios):.2f}x")
