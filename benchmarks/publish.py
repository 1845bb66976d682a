"""Runs the benchmarks, and puts their tables between the marks in docs/benchmarks.md and the README."""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

from tables import note

import convsmith as cs
from convsmith.bench.peers import HOW_TO_INSTALL, is_installed
from convsmith.core.hardware import cpu_name, host_target

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
SECTIONS = {
    "published": "benchmarks/published_models.py",
    "drop-in": "benchmarks/drop_in.py",
    "tolerance": "benchmarks/tolerance.py",
    "attention": "benchmarks/attention.py",
    "networks": "benchmarks/whole_networks.py",
    "kernels": "benchmarks/single_kernels.py --plot docs/layers.svg",
    "types": "benchmarks/narrow_types.py",
    "small-pairs": "benchmarks/small_pairs.py",
    "any-size": "benchmarks/any_size.py",
    "any-size-networks": "benchmarks/any_size_networks.py",
    "pytorch": "benchmarks/in_pytorch.py",
    "relax": "examples/offload_from_relax.py build/models/ResNet-50.onnx",
    "cores": "benchmarks/cores.py",
    "crowded": "benchmarks/crowded.py",
    "overheads": "benchmarks/overheads.py",
}
HEADLINES = ("published models",)
PACKAGES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def hardware() -> str:
    return f"{cs.get_num_threads()} threads of {cpu_name()}, `{host_target().name}`"


def setting() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(each)}" for each, name in PACKAGES.items())
    return f"Measured on {hardware()}, with oneDNN 3, {versions}."


def splice(page: Path, section: str, text: str) -> None:
    start, end = f"<!-- {section} -->", "<!-- end -->"
    filled = f"{start}\n{text.strip()}\n{end}"
    changed, count = re.subn(f"{start}.*?{end}", lambda _: filled, page.read_text("utf-8"), flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"{page} has {count} places for {section}; expected one")
    page.write_text(changed, "utf-8")


def headline() -> str:
    starts = tuple(f"| {each}" for each in HEADLINES)
    rows = [line for line in PAGE.read_text("utf-8").splitlines() if line.startswith(starts)]
    return "\n".join(
        [f"| untuned, on {hardware()} | geometric mean | median | worst |", "| --- " * 4 + "|", *rows]
    )


def output_of(command: str) -> str:
    """Each has a process of its own, and no tuning records."""
    note(f"\n{command}")
    environment = os.environ | {"CONVSMITH_RECORDS": str(ROOT / "build" / "no-records.jsonl")}
    return subprocess.check_output([sys.executable, *command.split()], cwd=ROOT, env=environment, text=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    chosen = parser.parse_args().sections
    for peer in (peer for peer in HOW_TO_INSTALL if not is_installed(peer)):
        parser.error(f"{peer} is missing: {HOW_TO_INSTALL[peer]}")
    if unknown := set(chosen) - SECTIONS.keys():
        parser.error(f"no section is called {', '.join(unknown)}")
    if set(chosen or SECTIONS) - {"published", "drop-in", "tolerance", "attention"}:
        output_of("benchmarks/networks.py")
    for section in chosen or SECTIONS:
        splice(PAGE, section, f"{output_of(SECTIONS[section]).strip()}\n\n{setting()}")
        if section == "published":
            splice(README, "headline", headline())
