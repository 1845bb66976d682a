"""Executes a kernel's own object code on an emulated Tiger Lake, which has AVX-512 and VNNI."""

import os
import subprocess
from pathlib import Path

import numpy as np

from convsmith.runtime.kernel import parameters_for

IMAGE, DATA = 0x100000, 0x1000000
LINKER_SCRIPT = f"""SECTIONS {{
  .image {IMAGE:#x} : {{ *(.entry) *(.text* .ltext* .rodata* .lrodata* .data* .got*) }}
  /DISCARD/ : {{ *(.eh_frame* .note* .comment) }}
}}"""
SETTINGS = f"""
megs: 64
cpu: model=tigerlake, reset_on_triple_fault=0
romimage: file=boot.bin
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
optramimage1: file=image.bin, address={IMAGE:#x}
optramimage2: file=data.bin, address={DATA:#x}
display_library: term
sound: driver=dummy
speaker: enabled=0
magic_break: enabled=1
panic: action=fatal
log: bochs.log
"""


def run(built, case, folder):
    artefact, data = built.artefact, bytearray()

    def place(array):
        start = DATA + len(data)
        data.extend(array.tobytes() + bytes(-array.nbytes % 64))
        return start

    def junk(size):
        return place(np.full(size, 255, np.uint8))

    first, second, out = place(case.first), place(case.second), place(result := case.empty_result())
    if case.problem.direction == "backward_weight":
        calls = {"run": (first, second, place(np.array([1, 0], "float32")), out)}
    else:
        packed = junk(artefact.packed_bytes)
        parameters = parameters_for(case.problem, case.options["bias"], case.options.get("quant"))
        calls = {"pack": (second, place(parameters), packed), "run": (first, packed, out)}
    statements = []
    for role, pointers in calls.items():
        entry = artefact.entries[role]
        lists = (place(np.array(each, "int64")) for each in (pointers, [case.problem.batch]))
        head = ", ".join(map(str, (*lists, junk(entry.shared_bytes), junk(entry.thread_bytes))))
        statements += [
            f"int {entry.symbol}({'long, ' * 7}long *);",
            f"for (long phase = 0, own[5]; {entry.symbol}({head}, phase, 0, 0, own), *own >= 0; phase++)",
            f"own[3] = -1, {entry.symbol}({head}, phase, 0, *own, own);",
        ]

    files = {
        "main.c": f'__attribute__((section(".entry"))) void start(void) {{ {" ".join(statements)} }}\n'
        "void *memset(void *to, int c, unsigned long n) "
        "{ while (n--) ((volatile char *)to)[n] = c; return to; }",
        "image.ld": LINKER_SCRIPT,
        "bochsrc": SETTINGS,
        "commands": f'continue\nwritemem "out.bin" {out:#x} {result.nbytes}\nquit\n',
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "data.bin").write_bytes(data)
    bare = [
        "-ffreestanding",
        "-fno-stack-protector",
        "-nostdlib",
        "-static",
        "-Wl,-T,image.ld,--build-id=none",
    ]
    for command in (
        ["cc", "-c", Path(__file__).with_name("bochs") / "boot.S", "-o", "boot.o"],
        ["objcopy", "-O", "binary", "-j", ".text", "boot.o", "boot.bin"],
        ["cc", *bare, "main.c", built.folder / "kernel.o", "-o", "image.elf"],
        ["objcopy", "-O", "binary", "image.elf", "image.bin"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    subprocess.run(
        ["bochs-bin", "-q", "-f", "bochsrc", "-rc", "commands"],
        cwd=folder,
        env={**os.environ, "TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
        check=False,  # it reports every exit as a failure
    )
    return np.fromfile(folder / "out.bin", result.dtype).reshape(result.shape)
