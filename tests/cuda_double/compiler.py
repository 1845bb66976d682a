"""Stands in for nvcc: builds CUDA source with g++ and the emulator. A "fat binary" is a library's path."""

import hashlib
import platform
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# A misaligned vector is a fault on a GPU, so it traps here too.
FLAGS = [
    "-O1",
    "-std=gnu++14",  # whose <cmath> is read in half the time
    "-w",
    "-fno-strict-aliasing",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
]


def as_call(found):
    """An instruction becomes the emulator's function of that name, whose operands are in PTX's order."""
    opcode, _, operands = found[1].rstrip(";").partition(" ")
    numbers = list(dict.fromkeys(map(int, re.findall(r"%(\d+)", operands))))
    values = [
        each.rstrip(" ,:")[:-1]
        for each in re.split(r'"[=+]?[rfln]"\(', found[2].removesuffix(': "memory"'))[1:]
    ]
    assert numbers == list(range(len(values))), found[0]
    return f"ptx::{opcode.replace('.', '_')}({', '.join(values)});"


def build(source, sm, folder):
    source = re.sub(r"#include <.*>", "", source)
    source = re.sub(r'asm(?: volatile)?\("([^"]*)"(.*)\);', as_call, source)
    source = re.sub(r"(HELPER Word load\(.*?\{)", r"\1 emulator::note(from, sizeof(Word));", source)
    source = re.sub(r"(HELPER void store\(.*?\{)", r"\1 emulator::note(to, sizeof(Word));", source)
    source = re.sub(r"\b((?:load|store|copy_async|load_matrices)<[\w ]+>\()&", r"\1AT_THIS_LINE + &", source)
    source = re.sub(r"(for \(int i\d+ = .*\{)", r"\1 emulator::next_turn();", source)
    for name, parameters in re.findall(r"^(convsmith_\w+)\((.*)\)", source, re.MULTILINE):
        source += f'extern "C" const int {name}_arguments = {parameters.count(",") + 1};\n'
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()}-{sm}.so"
    machine = [f"-D__CUDA_ARCH__={sm}0", *["-mf16c"] * (platform.machine() == "x86_64")]
    command = [
        "g++",
        *FLAGS,
        *machine,
        "-include",
        HERE / "emulator.h",
        "-shared",
        "-fPIC",
        folder / "emulator.o",
    ]
    subprocess.run([*command, "-xc++", "-", "-o", library], input=source.encode(), check=True)
    return bytes(library) + b"\0"


if __name__ == "__main__":
    folder, *_, code, _, built, given = sys.argv[1:]
    Path(built).write_bytes(build(Path(given).read_text(), re.search(r"sm_(\d+)", code)[1], Path(folder)))
