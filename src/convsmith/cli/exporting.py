"""The `export` command."""

from argparse import Namespace

from convsmith.compiler import kernels
from convsmith.core.text import knobs
from convsmith.export import writer
from convsmith.export.folder import require_usable
from convsmith.export.manifest import Manifest
from convsmith.runtime.targets import Hardware
from convsmith.sources.workload import Workload

from . import output
from .inputs import read_workload, requests_for


def export(args: Namespace) -> int:
    """Build a library from the records and the defaults, without searching."""
    write_export(read_workload(args), args)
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
            knobs(k.artefact.config),
            k.checked,
        )
        for k in exported
    ]
    output.print_table(("problem", "algorithm", "config", "checked"), rows)
    return 0


def write_export(workload: Workload, args: Namespace, hardware: Hardware | None = None) -> None:
    require_usable(args.out)
    requests = requests_for([*workload.counts, *workload.aliases], args, hardware=hardware)
    output.with_progress("building", map(kernels.build, requests), len(requests))
    writer.write(requests, args.out)
    if missing := requests[0].machine.target.missing():
        output.note(f"the kernels were not run or checked, since this machine lacks {', '.join(missing)}")
    output.note(f"the library is in {args.out}")
