"""One self-contained HTML page about a tuning run."""

import collections
import html
import os
import re
from collections.abc import Sequence
from pathlib import Path

from convsmith.core.errors import ArgumentError
from convsmith.core.storage import draft_beside
from convsmith.core.text import duration, knobs, printable
from convsmith.tuning.contest import Contest, Tuned

WIDTH, HEIGHT, LEFT, BOTTOM, TOP = 440, 170, 72, 36, 10  # of a chart, and its margins

_STYLE = """
:root { color-scheme: light dark; --ink: #2b6cb0; --faint: #8884; --muted: #888 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid var(--faint) }
td { overflow-wrap: anywhere }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.bar { height: .45rem; margin: 2px 0; background: var(--ink) } .bar.default { background: var(--muted) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr));
          gap: 1.5rem }
figure { margin: 0; overflow-wrap: anywhere } small { color: var(--muted) }
svg { width: 100% } text { font-size: 12px; fill: currentColor }
polyline { fill: none; stroke: var(--ink); stroke-width: 2 } line { stroke: var(--faint) }
"""


def require_writable(path: Path) -> None:
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ArgumentError(f"can't write a report to {path}; expected a file in a writable folder")


def write(path: Path, contests: Sequence[Contest], limits: Sequence[dict[str, float]]) -> None:
    """`limits` holds, for each contest, the least seconds that compute and memory allow."""
    machine = contests[0].request.machine
    finished = [(c, tuned, least) for c, least in zip(contests, limits, strict=True) if (tuned := c.result())]
    spent = collections.Counter[str]()
    for contest in contests:
        spent.update(contest.spent)
    activities = ", ".join(f"{activity} {seconds:.1f} s" for activity, seconds in spent.most_common())
    columns = ("default", "tuned", "gain", "share of the limit")
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>convsmith tuning report</title><style>{_STYLE}</style>
<h1>Tuning report</h1>
<p>{_text(machine.target.name)} on {machine.threads} &times; {_text(machine.name)}.
{sum(contest.trials for contest in contests)} trials: {activities}.</p>
<h2>Default against tuned</h2>
<table><tr><th>problem<th style="width: 20%">time{"".join(f'<th class="number">{c}' for c in columns)}
{"".join(_row(tuned, least) for _, tuned, least in finished)}</table>
<p><small>Grey is the default and blue the tuned kernel. The limit is the measured speed of arithmetic or of
memory, whichever allows less. Winograd, tensor cores and dp4a can pass it.</small></p>
<h2>Best time against trials</h2>
<div class="charts">{"".join(_chart(contest.history, tuned) for contest, tuned, _ in finished)}</div>
<h2>Why candidates failed</h2>
{_failures(contests)}
</html>
"""
    with draft_beside(path.absolute()) as draft:
        (draft / path.name).write_text(page, "utf-8")
        (draft / path.name).replace(path)


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _row(tuned: Tuned, least: dict[str, float]) -> str:
    longest, limit = max(tuned.seconds, tuned.default_seconds), max(least, key=least.__getitem__, default="")
    bars = "".join(
        f'<div class="bar {kind}" style="width: {seconds / longest:.0%}"></div>'
        for kind, seconds in (("default", tuned.default_seconds), ("tuned", tuned.seconds))
    )
    numbers = (
        duration(tuned.default_seconds),
        duration(tuned.seconds),
        f"{tuned.default_seconds / tuned.seconds:.2f}&times;",
        f"{least[limit] / tuned.seconds:.0%} of {limit}" if limit else "not measured",
    )
    cells = "".join(f'<td class="number">{number}' for number in numbers)
    return f"<tr><td>{_text(tuned.problem.name or tuned.problem)}<td>{bars}{cells}\n"


def _chart(history: Sequence[float], tuned: Tuned) -> str:
    times = [(trial, seconds) for trial, seconds in enumerate(history, 1) if seconds] or [(1, tuned.seconds)]
    top, last, floor = max(seconds for _, seconds in times), max(times[-1][0], 2), HEIGHT - BOTTOM

    def x(trial: float) -> float:
        return round(LEFT + (trial - 1) / (last - 1) * (WIDTH - LEFT - 16), 1)

    def y(seconds: float) -> float:
        return round(floor - seconds / top * (floor - TOP), 1)

    steps = " ".join(f"{x(trial)},{y(s)} {x(min(trial + 1, last))},{y(s)}" for trial, s in times)
    axes = [
        f'<line x1="{LEFT}" x2="{x(last)}" y1="{y(s)}" y2="{y(s)}"/>'
        f'<text x="{LEFT - 6}" y="{y(s) + 4}" text-anchor="end">{duration(s) if s else 0}</text>'
        for s in (0, top / 2, top)
    ]
    marks = ((1, "1"), ((1 + last) / 2, "trials"), (last, last))
    axes += [f'<text x="{x(at)}" y="{floor + 18}" text-anchor="middle">{label}</text>' for at, label in marks]
    return (
        f"<figure><figcaption>{_text(tuned.problem.name or tuned.problem)}<br>"
        f"<small>{_text(tuned.algorithm)}: {_text(knobs(tuned.config))}</small></figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(axes)}'
        f'<polyline points="{steps}"/></svg></figure>\n'
    )


def _failures(contests: Sequence[Contest]) -> str:
    """Reasons that differ only in their numbers are counted as one."""
    alike: dict[tuple[object, ...], list[str]] = {}
    for contest in contests:
        problem = contest.request.problem
        for candidate, error in contest.errors:
            key = (problem.name or problem, candidate.algorithm, re.sub(r"[0-9][0-9.e+-]*", "", str(error)))
            alike.setdefault(key, []).append(str(error))
    rows = [
        f'<tr><td>{_text(problem)}<td>{_text(algorithm)}<td class="number">{len(errors)}'
        f"<td>{_text(errors[0])}\n"
        for (problem, algorithm, _), errors in alike.items()
    ]
    header = '<tr><th>problem<th>algorithm<th class="number">count<th>reason'
    return f"<table>{header}{''.join(rows)}</table>" if rows else "<p>None failed.</p>"
