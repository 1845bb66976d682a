"""Compiling, tuning, exporting and loading."""

import collections
import math
import numbers
import os
import time
from collections.abc import Iterable
from pathlib import Path

from convsmith.compiler import kernels
from convsmith.compiler.kernels import AlgorithmInfo
from convsmith.compiler.records import Records, records_path
from convsmith.compiler.request import make_request
from convsmith.core.errors import ArgumentError, ArgumentTypeError
from convsmith.core.geometry import integer
from convsmith.core.problem import Problem
from convsmith.core.storage import as_path
from convsmith.export.library import Library
from convsmith.export.networks import write as write_network
from convsmith.export.writer import USUAL_NAME, write
from convsmith.network.recipe import Recipe
from convsmith.runtime.kernel import Kernel
from convsmith.runtime.network import Network
from convsmith.tuning.network import NetworkSession
from convsmith.tuning.search import Tuned
from convsmith.tuning.session import Budget, Session
from convsmith.tuning.workers import Workers

from .networks import machine_for


def compile(
    problem: Problem,
    *,
    target: str = "host",
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    records: Records = None,
    fast_math: bool = True,
    reproducible: bool = True,
    any_size: bool = False,
) -> Kernel:
    """Build a kernel, or fetch it from the cache.

    It uses `algorithm` if one is named, else the best tuning record, else the best default whose workspace
    fits `workspace_limit` bytes. `fast_math=False` rules out floating-point Winograd. `reproducible=False`
    lets a GPU add up a weight gradient atomically, in any order.

    With `any_size` it takes any batch and spatial sizes, and the problem's own are the typical ones.
    """
    options = (algorithm, workspace_limit, records, fast_math, reproducible, any_size)
    return kernels.kernel_for(make_request(problem, target, *options))


def algorithms(problem: Problem, *, target: str = "host", fast_math: bool = True) -> list[AlgorithmInfo]:
    """Each algorithm's `name`, `refusal` (None if it accepts) and default `workspace_bytes`."""
    return kernels.survey(make_request(problem, target, fast_math=fast_math))


def tune(
    problems: Iterable[Problem] | Network,
    *,
    target: str = "host",
    trials: int | None = None,
    seconds: float | None = None,
    records: Records = None,
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    fast_math: bool = True,
    reproducible: bool = True,
    tracker: str | None = None,
    key: str | None = None,
) -> list[Tuned]:
    """Search for each problem's fastest kernel, and add what is measured to the records.

    `trials` is for each problem and `seconds` for the whole run; with neither, it is 64 trials. A problem
    that is listed more often gets more of the seconds. `tracker` and `key` time on other machines.

    A network is tuned as a whole, for its own target, and uses the winners from then on.
    """
    if trials is not None:
        integer("trials", trials, 1)
    if seconds is not None and not isinstance(seconds, numbers.Real):
        raise ArgumentTypeError(f"seconds is {seconds!r}; expected a number")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds is {seconds}; expected a positive number")
    if isinstance(problems, Network):
        _refuse_for_networks(algorithm=algorithm, workspace_limit=workspace_limit, tracker=tracker, key=key)
        return _tune_network(problems, target, Budget(trials, seconds), records, fast_math)
    start, counts = time.monotonic(), collections.Counter(_listed(problems))
    counts.update({p: n - 1 for p, n in getattr(problems, "counts", {}).items() if p in counts})
    with Workers(target, tracker, key) as workers:
        options = (algorithm, workspace_limit, False, fast_math, reproducible)
        session = Session(
            [make_request(p, workers.hardware, *options) for p in counts], workers, records_path(records)
        )
        session.run(Budget(trials, seconds), list(counts.values()), start)
    session.require_all()
    return session.results()


def export(
    problems: Iterable[Problem] | Network,
    folder: str | os.PathLike[str],
    *,
    target: str = "host",
    records: Records = None,
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    fast_math: bool = True,
    reproducible: bool = True,
    name: str = USUAL_NAME,
    format: str = "c",
    any_size: bool = False,
) -> Path:
    """Write the kernels that `compile` would give as one library, each checked if this machine can run it.

    `target` may be a comma list of CPU targets. `format="tvm"` adds a module for `tvm.runtime.load_module`.
    With `any_size`, the C functions take the sizes.

    A network is written whole, with its weights and its winners; "host" then stands for its own target.
    """
    if isinstance(problems, Network):
        _refuse_for_networks(
            algorithm=algorithm, workspace_limit=workspace_limit, format=None if format == "c" else format
        )
        if any_size and not problems._plan.free_axes:
            raise ArgumentError("the network is for one size; pass any_size=True to compile_network")
        recipe = _recipe(problems, records, fast_math)
        machines = [
            recipe.choices.machine if each == "host" else machine_for(each) for each in str(target).split(",")
        ]
        return write_network(recipe, machines, as_path("folder", folder), name)
    options, listed = (
        (algorithm, workspace_limit, records, fast_math, reproducible, any_size),
        _listed(problems),
    )
    requests = [
        make_request(p, each, *options, to_ship=True) for each in str(target).split(",") for p in listed
    ]
    return write(requests, as_path("folder", folder), name, format)


def load(folder: str | os.PathLike[str], *, target: str | None = None) -> Library:
    """Open an export. It maps problems, and their names, to kernels, or has a `network`.

    It needs no TVM and no compiler. `target` picks one of its builds, or an OpenCL device;
    by default it is the best that runs here.
    """
    return Library(as_path("folder", folder), target)


def _tune_network(
    network: Network, target: str, budget: Budget, records: Records, fast_math: bool
) -> list[Tuned]:
    if target not in ("host", network.target):
        raise ArgumentError(f"target is {target!r}, but the network was compiled for {network.target}")
    start, recipe = time.monotonic(), _recipe(network, records, fast_math)
    with NetworkSession(recipe, network._last_inputs) as search:
        search.run(budget, start)
        vars(network).update(vars(search.recipe().network(search.planner)))
    return search.results()


def _recipe(network: Network, records: Records, fast_math: bool) -> Recipe:
    """What the network was compiled with holds, unless the caller says otherwise."""
    recipe = Recipe.of(network)
    path = recipe.choices.records if records is None else records_path(records)
    return recipe.choosing(records=path, fast_math=recipe.choices.fast_math and bool(fast_math))


def _refuse_for_networks(**options: object) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise ArgumentError(f"{name}={options[name]!r} is for kernels, and doesn't go with a network")


def _listed(problems: Iterable[Problem]) -> list[Problem]:
    listed = (
        list(problems) if isinstance(problems, Iterable) and not isinstance(problems, str) else [problems]
    )
    for problem in listed:
        if not isinstance(problem, Problem):
            raise ArgumentTypeError(f"problems holds {problem!r}; expected convsmith.Problem objects")
    return [problem for problem in listed if isinstance(problem, Problem)]
