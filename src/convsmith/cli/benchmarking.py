"""The `bench` command."""

import statistics
from argparse import Namespace
from collections.abc import Sequence

from convsmith.bench import plot
from convsmith.bench.compare import Comparison, compare
from convsmith.bench.peers import HOW_TO_INSTALL, KERNEL_PEERS, is_installed
from convsmith.compiler.installation import require_tvm
from convsmith.core.errors import ArgumentError, SetupError
from convsmith.core.text import duration
from convsmith.runtime.targets import find_target

from . import output
from .inputs import read_workload, requests_for


def bench(args: Namespace) -> int:
    """Time the kernels beside oneDNN, PyTorch and ONNX Runtime, and beside the machine's limits."""
    requests = requests_for(read_workload(args).counts, args)
    peers = chosen_peers(args.against, KERNEL_PEERS)
    if args.plot:
        plot.require_plottable(args.plot)
    find_target(args.target).require_runnable()
    require_tvm()
    results = output.with_progress("timing", compare(requests, peers, args.rounds), len(requests))
    for result in results:
        for peer, reason in result.peer_errors.items():
            output.note(f"{peer} did not run {output.label(result.problem)}: {reason}")
    if args.json:
        output.print_json(
            [
                vars(r) | output.identity(r.problem) | {"gops": output.gops(r.problem, r.seconds)}
                for r in results
            ]
        )
    else:
        _print(results, peers)
    if args.plot:
        plot.plot(results, peers, args.plot)
    return 0


def chosen_peers(against: str | None, known: Sequence[str]) -> list[str]:
    if against is None:
        for peer in (peer for peer in known if not is_installed(peer)):
            output.note(f"{peer} is left out; to compare with it, {HOW_TO_INSTALL[peer]}")
        return list(filter(is_installed, known))
    peers = (
        [] if against == "none" else list(dict.fromkeys(name.strip().lower() for name in against.split(",")))
    )
    for peer in peers:
        if peer not in known:
            raise ArgumentError(f"--against holds {peer!r}; expected {', '.join(known)} or none")
        if not is_installed(peer):
            raise SetupError(f"{peer} was not found; {HOW_TO_INSTALL[peer]}")
    return peers


def _print(results: Sequence[Comparison], peers: Sequence[str]) -> None:
    rows = [
        [
            output.label(r.problem),
            r.algorithm,
            duration(r.seconds),
            f"{output.gops(r.problem, r.seconds):.0f}",
            f"{r.share_of_limit:.0%} of {r.limit:7}",
            *(f"{speedup:.2f}x" if (speedup := r.speedup(peer)) else "-" for peer in peers),
        ]
        for r in results
    ]
    if peers and len(results) > 1:
        speedups = [[speedup for r in results if (speedup := r.speedup(peer))] for peer in peers]
        rows.append(
            [
                "geometric mean",
                *[""] * 4,
                *(f"{statistics.geometric_mean(s):.2f}x" if s else "-" for s in speedups),
            ]
        )
    output.print_table(
        ("problem", "algorithm", ">time", ">Gop/s", ">limit", *(f">vs {peer}" for peer in peers)), rows
    )
