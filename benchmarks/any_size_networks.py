"""One build of a network for any size, on several sizes, beside peers that are set up anew for each."""

import random

import networks
from tables import note, print_summary, times
from whole_networks import compared, lead

import convsmith as cs

SIZES = 5
MULTIPLES = {"U-Net": 16, "wav2vec": 1}  # that a network needs its sizes to be


def leads(name: str, multiple: int) -> list[float]:
    typical, rng, found = networks.NETWORKS[name].shape, random.Random(0), []
    model = networks.as_onnx(name, any_size=True)
    network = cs.compile_network(model, input_shapes={"x": typical}, any_size=True, records=False)
    for _ in range(SIZES):
        sizes = [round(size * rng.uniform(0.5, 1.5) / multiple) * multiple for size in typical[2:]]
        found.append(lead(compared(network, {"x": (*typical[:2], *sizes)})))
        note(times(found[-1]), name, sizes)
    return found


if __name__ == "__main__":
    title = f"one build on {SIZES} sizes, over the faster peer"
    print_summary(title, {name: leads(name, multiple) for name, multiple in MULTIPLES.items()})
