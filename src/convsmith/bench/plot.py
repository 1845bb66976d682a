"""A bar chart of speed-ups."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from convsmith.core.errors import ArgumentError, SetupError
from convsmith.core.hardware import cpu_name
from convsmith.core.storage import writing
from convsmith.core.text import printable

from .compare import Comparison

TITLES = {"onednn": "oneDNN", "torch": "PyTorch", "onnxruntime": "ONNX Runtime"}
SUFFIXES = (".png", ".svg", ".pdf")


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ArgumentError(f"--plot is {str(path)!r}; expected a name that ends in {', '.join(SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib; run `pip install matplotlib`")


def plot(comparisons: Sequence[Comparison], peers: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    height = 0.8 / max(len(peers), 1)
    figure = Figure((8, 1.2 + 0.2 * len(comparisons) * max(len(peers), 1)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for i, peer in enumerate(peers):
        rows = [(row, speedup) for row, each in enumerate(comparisons) if (speedup := each.speedup(peer))]
        bars = axes.barh(
            [row + i * height for row, _ in rows], [s for _, s in rows], height, label=TITLES[peer]
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    if peers:
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel("their time / convsmith's time")
        axes.legend(loc="best")
    else:
        axes.barh(range(len(comparisons)), [each.problem.flops / each.seconds / 1e9 for each in comparisons])
        axes.set_xlabel("Gop/s")
    labels = [printable(each.problem.name or str(each.problem).split()[-1]) for each in comparisons]
    axes.set_yticks(
        [row + 0.4 - height / 2 for row in range(len(labels))], labels, fontsize=8, parse_math=False
    )
    axes.set_ylim(len(labels), -0.8)
    axes.set_title(cpu_name(), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
