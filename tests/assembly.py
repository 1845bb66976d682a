"""Finds the hot loop in a kernel's assembly."""

import re

MULTIPLY = re.compile(r"\b(vfmadd\d+ps|vpdpbusd|vpdpwssd|vpmaddwd|vpmaddubsw|vdpbf16ps)\b")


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
