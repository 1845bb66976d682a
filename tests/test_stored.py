"""Files of every released format. The samples in stored/ are never rewritten."""

import json
import platform

import pytest
from helpers import ROOT

import convsmith as cs
from convsmith.compiler.checking import random_case

STORED = ROOT / "tests" / "stored"
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are for x86-64")


@pytest.mark.filterwarnings("ignore:the record for .* was tuned for")
@pytest.mark.parametrize(
    "line",
    (STORED / "records-1.jsonl").read_text().splitlines(),
    ids=lambda line: json.loads(line)["algorithm"],
)
def test_records_of_format_1(line):
    record = json.loads(line)
    problem = cs.Problem.parse(record["problem"])
    kernel = cs.compile(problem, target="generic", records=STORED / "records-1.jsonl")
    assert kernel.algorithm == record["algorithm"]
    assert record["config"].items() <= kernel.config.items()
    assert random_case(problem).check(kernel) <= 1e-5


def test_export_of_format_1():
    library = cs.load(STORED / "export-1")
    assert [problem.name for problem in library] == ["forward", "int8", "gradient"]
    for problem, kernel in library.items():
        assert random_case(problem).check(kernel) <= 1e-5
    case = random_case(library["int8"].problem)
    assert (
        case.error(library["int8"].bind(case.second, **case.options)(case.first, out=case.empty_result()))
        == 0
    )
