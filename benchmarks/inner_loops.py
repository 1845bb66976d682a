"""llvm-mca's estimate of how near the hottest loop of each default kernel comes to the arithmetic peak.

Usage: inner_loops.py TARGET LLVM_CPU SOURCE...
"""

import re
import subprocess
import sys

import convsmith as cs
from convsmith.sources.reading import read_sources

MULTIPLY = re.compile(r"\b(vfmadd\d+ps|vpdpbusd|vpdpwssd|vpmaddwd)\b")
MULTIPLIES_A_CYCLE = 2


def innermost_loops(assembly: str) -> list[list[str]]:
    """The instructions of each block that jumps back to its own start."""
    loops, label, block = [], None, list[str]()
    for line in assembly.splitlines():
        text = line.partition("#")[0].strip()
        if text.startswith(".LBB"):
            label, block = text.rstrip(":"), []
        elif text and not text.startswith(".") and not text.endswith(":"):
            block.append(text)
            if text.split()[-1] == label:
                loops.append(block[:-1])
    return loops


def multiplies(loop: list[str]) -> int:
    return sum(bool(MULTIPLY.search(instruction)) for instruction in loop)


def hottest_loop(assembly: str) -> list[str]:
    """The largest register tile. Transforms and activations multiply too, but far more sparsely."""
    return max(
        (loop for loop in innermost_loops(assembly) if 4 * multiplies(loop) > len(loop)), key=multiplies
    )


def share_of_peak(loop: list[str], cpu: str) -> float:
    command = ["llvm-mca", f"-mcpu={cpu}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    cycles = int(report.partition("Total Cycles:")[2].split()[0])
    return 100 * multiplies(loop) / MULTIPLIES_A_CYCLE / cycles


if __name__ == "__main__":
    target, cpu, *sources = sys.argv[1:]
    for problem in read_sources(sources, {"layout": "channels_last"}).counts:
        kernel = cs.compile(problem, target=target, records=False)
        if problem.groups == 1:
            share = share_of_peak(hottest_loop(kernel.source()), cpu)
            print(f"{share:4.0%}  {kernel.algorithm:12} {problem.name}")
