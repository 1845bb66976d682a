"""The commands that leave files behind."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from convsmith.compiler import kernels
from convsmith.compiler.records import records_path
from convsmith.compiler.request import Request
from convsmith.core.problem import Problem
from convsmith.core.text import printable
from convsmith.export import writer
from convsmith.export.folder import require_usable
from convsmith.export.manifest import Manifest
from convsmith.sources.workload import Workload
from convsmith.tuning.session import USUAL_TRIALS, Budget, Tuned, tune_all

from . import output
from .inputs import read_workload, requests_for


def tune(args: Namespace) -> int:
    """Search for the fastest kernels, check them and record them."""
    workload = read_workload(args)
    requests = requests_for(workload.counts, args, with_records=False)
    if args.out:
        require_usable(args.out)
    with tempfile.TemporaryDirectory() as scratch:
        kept = records_path(args.records)
        args.records = kept or Path(scratch) / "records.jsonl"  # the export finds the winners there
        _print_tuned(_search(requests, args), args.json)
        if kept:
            output.note(f"records are in {kept}")
        if args.out:
            _export(workload, args)
    return 0


def export(args: Namespace) -> int:
    """Build a library from the records and the defaults, without searching."""
    _export(read_workload(args), args)
    exported = Manifest.read(args.out).kernels
    if args.json:
        output.print_json(
            [{"names": k.names, "checked": k.checked, **k.artefact.to_json()} for k in exported]
        )
        return 0
    rows = [
        (
            ", ".join(k.names) or k.artefact.problem,
            k.artefact.algorithm,
            output.knobs(k.artefact.config),
            k.checked,
        )
        for k in exported
    ]
    output.print_table(("problem", "algorithm", "config", "checked"), rows)
    return 0


def _export(workload: Workload, args: Namespace) -> None:
    require_usable(args.out)
    requests = requests_for([*workload.counts, *workload.aliases], args)
    output.with_progress("building", map(kernels.build, requests), len(requests))
    writer.write(requests, args.out)
    if missing := requests[0].machine.target.missing():
        output.note(f"the kernels were not run or checked, since this machine lacks {', '.join(missing)}")
    output.note(f"the library is in {args.out}")


def _search(requests: Sequence[Request], args: Namespace) -> list[Tuned]:
    results: list[Tuned] = []
    start, trials = time.monotonic(), args.trials or (None if args.seconds else USUAL_TRIALS)
    with output.progress_bar("tuning", 1) as bar:

        def show(problem: Problem, done: int, best: float) -> None:
            by_trials = (len(results) + min(done / trials, 1) if trials else 0) / len(requests)
            by_time = (time.monotonic() - start) / args.seconds if args.seconds else 0
            bar.set_postfix_str(
                f"{printable(output.label(problem))[-40:]}: {output.duration(best)}", refresh=False
            )
            bar.update(min(max(by_trials, by_time), 0.999) - bar.n)

        for tuned in tune_all(requests, Budget(args.trials, args.seconds), args.records, show):
            results.append(tuned)
    return results


def _print_tuned(results: Sequence[Tuned], as_json: bool) -> None:
    if as_json:
        extras = [
            {"gops": output.gops(t.problem, t.seconds), "gain": t.default_seconds / t.seconds}
            for t in results
        ]
        output.print_json(
            [vars(t) | output.identity(t.problem) | more for t, more in zip(results, extras, strict=True)]
        )
        return
    rows = [
        (
            output.label(t.problem),
            t.algorithm,
            output.knobs(t.config),
            output.duration(t.seconds),
            f"{output.gops(t.problem, t.seconds):.0f}",
            f"{t.default_seconds / t.seconds:.2f}x",
            f"{t.trials} ({t.failures} failed)" if t.failures else t.trials,
        )
        for t in results
    ]
    output.print_table(("problem", "algorithm", "config", ">time", ">Gop/s", ">gain", ">trials"), rows)
