"""Whole networks beside ONNX Runtime and OpenVINO."""

from pathlib import Path

import networks
from tables import note, print_summary, print_table, times

import convsmith as cs
from convsmith.bench.networks import NetworkComparison, compare
from convsmith.bench.peers import NETWORK_PEERS
from convsmith.network.recipe import Recipe

ROUNDS = 11


def compared(network: cs.Network, shapes: dict[str, tuple[int, ...]] | None = None) -> NetworkComparison:
    result = compare(Recipe.of(network), NETWORK_PEERS, ROUNDS, shapes)
    if result.peer_errors or result.was_busy:
        raise SystemExit(f"no fair comparison: {result.peer_errors or 'the machine is busy'}")
    return result


def lead(result: NetworkComparison) -> float:
    return min(result.peer_seconds.values()) / result.seconds


def measured(model: Path) -> NetworkComparison:
    result = compared(cs.compile_network(model, records=False))
    note(times(lead(result)), model.stem)
    return result


def row(name: str, result: NetworkComparison) -> list[str]:
    seconds = (result.seconds, *(result.peer_seconds[peer] for peer in NETWORK_PEERS))
    return [name, *(f"{each * 1e3:.2f} ms" for each in seconds), times(lead(result))]


if __name__ == "__main__":
    floats = {name: measured(networks.as_onnx(name)) for name in networks.NETWORKS}
    integers = {f"{name}, int8": measured(networks.as_int8(name)) for name in networks.QUANTIZED}
    print_table(
        ["network", "convsmith", "ONNX Runtime", "OpenVINO", "over the faster"],
        (row(name, result) for name, result in (floats | integers).items()),
    )
    title = "float32 networks, over the faster of ONNX Runtime and OpenVINO"
    print_summary("", {title: list(map(lead, floats.values()))})
