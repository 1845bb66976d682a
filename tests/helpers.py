import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import convsmith as cs
from convsmith.compiler import cache
from convsmith.compiler.choice import find_algorithm, job_of
from convsmith.compiler.lowering import lower
from convsmith.compiler.request import make_request
from convsmith.core.hardware import TARGETS
from convsmith.core.storage import cache_folder
from convsmith.runtime.kernel import make_kernel
from convsmith.sources.reading import read_sources

ROOT = Path(__file__).parent.parent
WORKLOADS = ROOT / "benchmarks" / "workloads"
RUNNABLE = [name for name, target in TARGETS.items() if not target.missing()]


def random(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtype.startswith("float"):
        return rng.standard_normal(shape, np.float32).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_close(got, expected, bound=1e-4):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    assert np.abs(got - expected).max(initial=0) <= bound * np.abs(expected).max(initial=0)


def workload(name, **flags):
    return list(read_sources([str(WORKLOADS / f"{name}.txt")], {"layout": "channels_last", **flags}).counts)


def reworded(problem, flags):
    """The same shapes with other flags."""
    return cs.Problem.parse(f"{flags} {str(problem).split()[-1]}")


def require_target(name):
    if missing := TARGETS[name].missing():
        pytest.skip(f"this CPU lacks {', '.join(missing)}")


def lowered(problem, algorithm, target="host", **knobs):
    """An algorithm's default, with some knobs turned."""
    job = job_of(make_request(problem, target, reproducible=False))
    chosen = find_algorithm(job, algorithm)
    config = chosen.default(job) | knobs
    assert not chosen.refusal(job)
    assert not chosen.conflict(job, config)
    return lower(job, chosen, config)


def built(low):
    folder = cache_folder() / "by_config" / next(iter(low.nests))
    return cache.find(folder) or cache.store(folder, low.artefact, low.code())


def kernel_of(low):
    return make_kernel(low.artefact, built(low).load, lambda: low)


def kernel_with(problem, algorithm, target="host", **knobs):
    return kernel_of(lowered(problem, algorithm, target, **knobs))


def python(program, *args, timeout=180, check=True, launcher=(), **environment):
    """Run a program in a new interpreter."""
    done = subprocess.run(
        [*launcher, sys.executable, "-c", textwrap.dedent(program), *map(str, args)],
        env={**os.environ, "OMP_NUM_THREADS": "2", **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
