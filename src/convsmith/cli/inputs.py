"""From parsed arguments to problems and requests."""

from argparse import Namespace
from collections.abc import Iterable

from convsmith.compiler.request import Request, make_request
from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.layout import Layout
from convsmith.core.problem import Problem
from convsmith.runtime.targets import Hardware, find_target
from convsmith.sources.reading import read_sources
from convsmith.sources.workload import Workload

from .output import label, note

MOST_REASONS = 50


def read_workload(args: Namespace) -> Workload:
    for name in args.target.split(",") if args.out else [args.target]:
        find_target(name)
    batch_size(args)
    flags = {"layout": Layout.named(args.layout).name, "dir": args.dir, "dt": args.dt, "mb": args.mb}
    workload = read_sources(
        args.sources,
        {key: value for key, value in flags.items() if value},
        dict(args.input_shape or ()),
        args.training,
    )
    shown = workload.skipped if args.verbose else workload.skipped[:MOST_REASONS]
    for reason in shown:
        note(f"skipped {reason}")
    if more := len(workload.skipped) - len(shown):
        note(f"skipped {more} more; --verbose lists them all")
    args.lost += workload.lost
    return workload


def batch_size(args: Namespace) -> int | None:
    if args.mb and not args.mb.isdecimal():
        raise ArgumentError(f"--batch (--mb) is {args.mb!r}; expected a number")
    return int(args.mb) if args.mb else None


def requests_for(
    problems: Iterable[Problem],
    args: Namespace,
    with_records: bool = True,
    hardware: Hardware | None = None,
    *,
    to_ship: bool = False,
) -> list[Request]:
    requests, records = [], args.records if with_records else False
    for problem in problems:
        try:
            requests.append(
                make_request(
                    problem,
                    hardware or args.target,
                    args.algorithm,
                    args.workspace_limit,
                    records,
                    args.fast_math,
                    args.reproducible,
                    args.any_size and with_records,
                    to_ship=to_ship,
                )
            )
        except UnsupportedError as error:
            note(f"skipped {label(problem)}: {error}")
            args.refused.add(problem)
    if not requests:
        raise ArgumentError("the target takes none of the problems")
    return requests
