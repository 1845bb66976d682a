"""The attention kernel beside PyTorch's, in turns.

Each has a process of its own, so their threads never meet.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tables import print_table, times

import convsmith as cs
from convsmith.compiler.worker import Worker
from convsmith.tuning import timing

LENGTHS, HEADS, DEPTH, ROUNDS = (256, 512, 1024, 2048, 4096), 8, 64, 9


def operands(length: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((3, 1, HEADS, length, DEPTH), "float32"))


@functools.cache
def network(length: int) -> cs.Network:
    import onnx

    kind = f"float[1, {HEADS}, {length}, {DEPTH}]"
    graph = f"g ({kind} q, {kind} k, {kind} v) => ({kind} y) {{ y = Attention(q, k, v) }}"
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 23]> {graph}')
    return cs.compile_network(model, records=False)


@functools.cache
def call(side: str, length: int) -> Callable[[], object]:
    if side == "ours":
        return functools.partial(network(length), *operands(length))
    import torch

    torch.set_num_threads(cs.get_num_threads())
    return functools.partial(
        torch.nn.functional.scaled_dot_product_attention, *map(torch.from_numpy, operands(length))
    )


def result(side: str, length: int) -> np.ndarray:
    return np.asarray(call(side, length)()).ravel()


def burst(side: str, length: int) -> float:
    return timing.burst(timing.wall_clock(call(side, length)), 0.05)


if __name__ == "__main__":
    rows, environment = [], {"PYTHONPATH": str(Path(__file__).parent)}
    with contextlib.ExitStack() as stack:
        workers = {side: stack.enter_context(Worker(environment)) for side in ("ours", "torch")}
        for length in LENGTHS:
            np.testing.assert_allclose(
                *(w.call("attention:result", side, length) for side, w in workers.items()), atol=1e-4
            )
            bursts = [
                functools.partial(w.call, "attention:burst", side, length) for side, w in workers.items()
            ]
            ours, theirs = timing.in_turns(bursts, ROUNDS)
            workspace = f"{network(length).workspace_bytes >> 10} KiB"
            rows.append(
                [length, f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms", times(theirs / ours), workspace]
            )
    print_table(["length", "convsmith", "PyTorch", "over PyTorch", "our workspace"], rows)
