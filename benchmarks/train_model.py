"""Trains the cost model that ships with the package, from records that were tuned on this machine.

convsmith tune benchmarks/workloads/training.txt --trials 24 --records training.jsonl
python benchmarks/train_model.py training.jsonl
"""

import argparse
import gzip
import statistics
from pathlib import Path

import numpy as np

import convsmith as cs
from convsmith.compiler import records
from convsmith.compiler.choice import find_algorithm, job_of
from convsmith.compiler.record_files import by_search
from convsmith.compiler.request import make_request
from convsmith.tuning import model
from convsmith.tuning.space import Space

SETTINGS = {"max_depth": 6, "eta": 0.06, "min_child_weight": 10, "subsample": 0.8, "colsample_bytree": 0.5}
ROUNDS, FOLDS, FIRST = 200, 5, 3


def samples(trials: list[records.Record]) -> list[model.Sample]:
    request = make_request(cs.Problem.parse(trials[0].problem), trials[0].target)
    job = job_of(request)
    own = [
        r
        for r in trials
        if r.is_from(request.machine) and r.seconds and not r.final and r.algorithm != "auto"
    ]
    spaces = {name: Space(job, find_algorithm(job, name)) for name in {r.algorithm for r in own}}
    return [
        (spaces[r.algorithm].features(r.config), r.seconds)
        for r in own
        if not spaces[r.algorithm].algorithm.fault(job, r.config)
    ]


def report(problems: list[list[model.Sample]]) -> None:
    """How good its first choices are on problems that it was not trained on."""
    losses = []
    for fold in range(FOLDS):
        booster = model.fit([each for i, each in enumerate(problems) if i % FOLDS != fold], SETTINGS, ROUNDS)
        for each in problems[fold::FOLDS]:
            rows, seconds = [row for row, _ in each], np.array([time for _, time in each])
            chosen = seconds[np.argsort(model.guess(booster, rows))[:FIRST]]
            losses.append((chosen.min() / seconds.min(), np.median(seconds) / seconds.min()))
    first, median = map(statistics.geometric_mean, zip(*losses, strict=True))
    print(
        f"the best of its first {FIRST} takes {first:.3f} times the best time; the median trial, {median:.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("records", nargs="+", type=Path)
    read = [record for path in parser.parse_args().records for record in records.read_file(path).records]
    problems = [found for trials in by_search(read).values() if len(found := samples(trials)) > 1]
    print(f"{sum(map(len, problems))} trials of {len(problems)} problems")
    report(problems)
    model.PRIOR.write_bytes(gzip.compress(model.fit(problems, SETTINGS, ROUNDS).save_raw("json"), mtime=0))
