"""Trains the cost model that ships with the package, on layers and networks that it tunes here.

It takes about half an hour on two cores. The trials are kept, so a run that is stopped loses nothing.
"""

import argparse
import collections
import gzip
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import training_steps
from tables import note, print_table

import convsmith as cs
from convsmith.compiler import records
from convsmith.compiler.choice import find_algorithm, job_of
from convsmith.compiler.request import Request, make_request
from convsmith.core.hardware import TARGETS, host_target
from convsmith.network.recipe import Recipe
from convsmith.sources.reading import read_sources
from convsmith.tuning import model
from convsmith.tuning.space import Space

HERE = Path(__file__).parent
SETTINGS = {"max_depth": 6, "eta": 0.06, "min_child_weight": 5, "subsample": 0.8, "colsample_bytree": 0.5}
ROUNDS, FOLDS, FIRST = 200, 5, 3


def tuned(target: str, path: Path, trials: int) -> Iterator[Request]:
    """Yields each layer and each step, once it has its trials."""
    layers = read_sources([str(HERE / "workloads" / "training.txt")], {"layout": "channels_last"}).counts
    if trials:
        cs.tune(layers, target=target, trials=trials, records=path)
    yield from (make_request(each, target) for each in layers)
    for file in training_steps.models():
        note(target, file.stem)
        recipe = Recipe.of(network := cs.compile_network(file, target=target, records=False))
        if trials:
            cs.tune(network, trials=trials, records=path)
        yield from dict.fromkeys(map(recipe.choices.request, recipe.planner().steps(recipe.choices)))


def samples(request: Request, path: Path) -> list[model.Sample]:
    job, trials = job_of(request), records.read(path, request.key, request.machine.target.name)
    own = [r for r in trials if r.is_from(request.machine) and r.seconds and not r.final]
    spaces = {name: Space(job, find_algorithm(job, name)) for name in {r.algorithm for r in own}}
    usable = (r for r in own if not spaces[r.algorithm].algorithm.fault(job, r.config))
    return [(spaces[r.algorithm].features(r.config), r.seconds) for r in usable]


def report(kinds: list[str], problems: list[list[model.Sample]]) -> None:
    """Prints how good its first choices are, on problems that it was not trained on."""
    losses = collections.defaultdict(list)
    for fold in range(FOLDS):
        booster = model.fit([each for i, each in enumerate(problems) if i % FOLDS != fold], SETTINGS, ROUNDS)
        for kind, each in zip(kinds[fold::FOLDS], problems[fold::FOLDS], strict=True):
            rows, seconds = [row for row, _ in each], np.array([time for _, time in each])
            chosen = seconds[np.argsort(model.guess(booster, rows))[: min(FIRST, len(rows) // 2)]]
            losses[kind].append((chosen.min() / seconds.min(), np.median(seconds) / seconds.min()))
    print_table(
        ["kind", "problems", "its first choices, over the best time", "the median trial"],
        (
            [kind, len(own), *(f"{statistics.geometric_mean(each):.3f}" for each in zip(*own, strict=True))]
            for kind, own in losses.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, default=HERE.parent / "build" / "training.jsonl")
    parser.add_argument("--trials", type=int, default=12, help="more, for each problem; 0 only fits")
    arguments = parser.parse_args()
    targets = dict.fromkeys([host_target().name, *["avx2"] * (not TARGETS["avx2"].missing())])
    requests = [each for target in targets for each in tuned(target, arguments.records, arguments.trials)]
    found = {each: own for each in requests if len(own := samples(each, arguments.records)) > 1}
    note(f"{sum(map(len, found.values()))} trials of {len(found)} problems")
    kinds = ["convolution" if isinstance(x.problem, cs.Problem) else x.problem.operation.name for x in found]
    report(kinds, list(found.values()))
    booster = model.fit(list(found.values()), SETTINGS, ROUNDS)
    model.PRIOR.write_bytes(gzip.compress(booster.save_raw("json"), mtime=0))
