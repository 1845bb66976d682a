"""The commands that only look."""

import dataclasses
from argparse import Namespace
from typing import Any

from convsmith.compiler import kernels
from convsmith.compiler.checking import random_case
from convsmith.compiler.installation import require_tvm
from convsmith.compiler.request import Request
from convsmith.core.errors import BuildError, CheckError, SetupError, UnsupportedError
from convsmith.core.hardware import TARGETS, cpu_name
from convsmith.core.text import knobs, printable
from convsmith.runtime import threads
from convsmith.runtime.gpu import opencl
from convsmith.runtime.gpu.plan import Plan
from convsmith.runtime.targets import find_target, hardware_for
from convsmith.runtime.toolchain import c_compiler

from . import output
from .inputs import read_workload, requests_for

LISTED = (
    "direction",
    "layout",
    "dtype",
    "x_shape",
    "w_shape",
    "y_shape",
    "groups",
    "stride",
    "dilation",
    "padding",
)


def list_problems(args: Namespace) -> int:
    """Show the distinct problems that the sources hold."""
    counts = read_workload(args).counts.items()
    if args.json:
        output.print_json(
            [
                {**output.identity(p), "count": n, **{key: getattr(p, key) for key in LISTED}}
                for p, n in counts
            ]
        )
    else:
        output.print_table(
            ("name", ">count", ">Mop", "problem"),
            [(p.name or "", n, f"{p.flops / 1e6:.1f}", p) for p, n in counts],
        )
    return 0


def targets(args: Namespace) -> int:
    """Show what this machine can run, and what it lacks for the rest."""
    host = find_target("host")
    rows: list[dict[str, Any]] = [
        {"name": t.name, "missing": t.missing(), "device": f"{t.registers} registers of {t.lanes} lanes"}
        for t in TARGETS.values()
    ]
    numbered = [] if find_target("opencl").missing() else range(len(opencl.devices()))
    for name in [*([f"opencl:{number}" for number in numbered] or ["opencl"]), find_target("cuda").name]:
        target = find_target(name)
        rows.append({"name": name, "missing": target.missing(), "device": hardware_for(target, 1).name})
    for requirement in (require_tvm, c_compiler):
        try:
            requirement()
        except SetupError as error:
            output.note(str(error))
    if args.json:
        output.print_json(
            [row | {"runs": not row["missing"], "host": row["name"] == host.name} for row in rows]
        )
        return 0
    print(f"{printable(cpu_name())}, {threads.count} threads; host is {host.name}")
    states = [
        (r["name"], r["device"], f"lacks {', '.join(r['missing'])}" if r["missing"] else "yes") for r in rows
    ]
    output.print_table(("target", "hardware", "runs here"), states)
    return 0


def explain(args: Namespace) -> int:
    """Show which algorithm is chosen, which are usable, and why the others refuse."""
    reports = []
    for request in requests_for(read_workload(args).counts, args):
        kernel = kernels.kernel_for(request)
        is_tuned = any((r.algorithm, r.config) == (kernel.algorithm, kernel.config) for r in request.records)
        rows = [
            {**info._asdict(), "status": "refused" if info.refusal else "usable"}
            for info in kernels.survey(request)
        ]
        for row in rows:
            if row["name"] == kernel.algorithm:
                row.update(status="chosen", workspace_bytes=kernel.workspace_bytes)
        report = {**output.identity(request.problem), "target": kernel.target, "algorithm": kernel.algorithm}
        report |= {"config": kernel.config, "tuned": is_tuned, "algorithms": rows}
        if isinstance(plan := kernel._artefact.entries["run"], Plan):
            report["launches"] = [
                {"grid": each.grid, "block": each.block, "local_bytes": each.local_bytes}
                for each in plan.launches
            ]
        report |= {"tir": kernel.tir().script()} if args.tir else {}
        reports.append(report | ({"source": kernel.source()} if args.source else {}))
        if not args.json:
            _print_explanation(reports[-1])
    if args.json:
        output.print_json(reports)
    return 0


def _print_explanation(report: dict[str, Any]) -> None:
    print(
        printable(
            f"{report['name'] + ': ' if report['name'] else ''}{report['problem']} on {report['target']}"
        )
    )
    chosen = f"{knobs(report['config'])} ({'tuned' if report['tuned'] else 'default'})"
    rows = [
        (
            a["name"],
            a["status"],
            "" if a["refusal"] else a["workspace_bytes"],
            a["refusal"] or chosen * (a["status"] == "chosen"),
        )
        for a in report["algorithms"]
    ]
    output.print_table(("algorithm", "status", ">workspace", ""), rows)
    for launch in report.get("launches", ()):
        block = "x".join(map(str, launch["block"]))
        print(f"launch: grid {launch['grid']}, block {block}, {launch['local_bytes']} bytes of local memory")
    print(*(report[key] for key in ("tir", "source") if key in report), sep="\n")


def verify(args: Namespace) -> int:
    """Check each algorithm that accepts against the float64 reference."""
    find_target(args.target).require_runnable()
    requests = requests_for(read_workload(args).counts, args)
    rows = [
        row
        for rows in output.with_progress("verifying", map(_verify, requests), len(requests))
        for row in rows
    ]
    failed = sum(row["status"] == "failed" for row in rows)
    if args.json:
        output.print_json(rows)
        return int(failed > 0)
    cells = [
        (
            r["name"] or r["problem"],
            r["algorithm"],
            "" if r["error"] is None else f"{r['error']:.1e}",
            r["reason"] or "ok",
        )
        for r in rows
    ]
    output.print_table(("problem", "algorithm", ">error", "result"), cells)
    skipped = sum(row["status"] == "skipped" for row in rows)
    print(f"{len(rows) - failed - skipped} passed, {failed} failed" + f", {skipped} skipped" * bool(skipped))
    return int(failed > 0)


def _verify(request: Request) -> list[dict[str, Any]]:
    problem, rows = request.problem, []
    names = (
        [request.algorithm]
        if request.algorithm
        else [a.name for a in kernels.survey(request) if not a.refusal]
    )
    case = random_case(problem)
    for name in names:
        row = {
            **output.identity(problem),
            "algorithm": name,
            "status": "passed",
            "error": None,
            "reason": None,
        }
        try:
            row["error"] = case.check(
                kernels.kernel_for(dataclasses.replace(request, algorithm=name)), request.fast_math
            )
        except UnsupportedError as error:
            row.update(status="skipped", reason=f"skipped: {error}")
        except (BuildError, CheckError) as error:
            row.update(status="failed", reason=f"FAILED: {error}")
        rows.append(row)
    return rows
