"""The `records` command."""

from argparse import Namespace
from typing import Any

from convsmith.compiler import record_files, records
from convsmith.core.errors import ArgumentError
from convsmith.core.text import duration, knobs

from . import output


def manage_records(args: Namespace) -> int:
    """Show, merge or prune files of tuning records."""
    if (not args.files) if args.action == "merge" else args.out:
        raise ArgumentError(
            "expected `records show [FILE...]`, `records prune [FILE...]` "
            "or `records merge FILE... [--out FILE]`"
        )
    files = args.files or [records.records_path(None)]
    if args.action == "show":
        _show([record for path in files for record in records.read_file(path).records], args.json)
        return 0
    out = records.records_path(args.out)
    changed = (
        {out: record_files.merge(files, out)}
        if out and args.action == "merge"
        else {f: record_files.prune(f) for f in files}
    )
    rows = [
        {"file": str(path), "before": before, "after": after} for path, (before, after) in changed.items()
    ]
    if args.json:
        output.print_json(rows)
    else:
        output.print_table(("file", ">lines before", ">after"), [list(row.values()) for row in rows])
    return 0


def _show(found: list[records.Record], as_json: bool) -> None:
    rows: list[dict[str, Any]] = []
    for (problem, target, cpu, threads), group in record_files.by_search(found).items():
        winner = next((record for record in records.leaders(group) if record.final), None)
        rows.append(
            {"problem": problem, "target": target, "cpu": cpu, "threads": threads}
            | {key: getattr(winner, key, None) for key in ("algorithm", "config", "seconds")}
            | {"trials": sum(not r.final for r in group), "failures": sum(r.seconds is None for r in group)}
        )
    if as_json:
        output.print_json(rows)
        return
    cells = [
        (
            r["problem"],
            f"{r['target']}, {r['threads']} x {r['cpu']}",
            r["trials"],
            r["failures"],
            duration(r["seconds"]) if r["seconds"] else "-",
            f"{r['algorithm']} {knobs(r['config'])}" if r["algorithm"] else "no re-measurement yet",
        )
        for r in rows
    ]
    output.print_table(("problem", "hardware", ">trials", ">failed", ">time", "winner"), cells)
