"""Builds an export's shared and static library from the files in c/ and tables that describe its kernels."""

import functools
import importlib.util
import math
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from convsmith.core.errors import SetupError
from convsmith.core.hardware import Target
from convsmith.core.problem import DIRECTIONS, operand_shapes, result_channels
from convsmith.runtime import shim, toolchain
from convsmith.runtime.artefact import Entry
from convsmith.runtime.gpu.plan import Plan

from .c_interface import Interface
from .manifest import Exported

SOURCES = Path(__file__).with_name("c")
ROLES = ("run", "pack", "bias")

_CMAKE = """\
# find_package(@name@ PATHS <this folder>) gives the targets @name@::@name@ and @name@::static.
if(NOT TARGET @name@::@name@)
  add_library(@name@::@name@ SHARED IMPORTED)
  add_library(@name@::static STATIC IMPORTED)
  set_target_properties(@name@::@name@ PROPERTIES IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib@name@.so")
  set_target_properties(@name@::static PROPERTIES IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib@name@.a"
                        INTERFACE_LINK_LIBRARIES "@libraries@")
  set_target_properties(@name@::@name@ @name@::static PROPERTIES
                        INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()
"""


def write(folder: Path, interface: Interface, objects: Sequence[Path], *, for_tvm: bool) -> None:
    name = interface.name
    (folder / f"{name}.h").write_text(interface.header())
    with tempfile.TemporaryDirectory(prefix="convsmith-") as scratch:
        source, own, whole = (Path(scratch, each) for each in ("library.c", "library.o", f"{name}.o"))
        source.write_text(_source(interface))
        # Device code is included by its name in the folder.
        build = functools.partial(toolchain.compile_to, own, "-c", source, "-I.", folder=folder)
        flags = shim.with_openmp(build) if interface.on_cpu else ("-ldl",)
        if not interface.on_cpu:
            build()
        toolchain.link(
            [own, *objects], folder / f"lib{name}.so", f"-Wl,-soname,lib{name}.so", *shim.LINK_FLAGS, *flags
        )
        # One object whose other symbols are local, so that two exports can be linked into one program.
        toolchain.compile_to(whole, "-r", "-nostdlib", "-Wl,-z,noexecstack", own, *objects)
        toolchain.binutil("objcopy", "--wildcard", f"--keep-global-symbol={name}_*", whole)
        toolchain.binutil("ar", "rcsD", folder / f"lib{name}.a", whole)
        if for_tvm:
            source.write_text(_source(interface) + _tvm_functions(interface))
            toolchain.link(
                [source, *objects],
                folder / f"{name}.tvm.so",
                f"-I{folder}",
                f"-I{_tvm_headers()}",
                *shim.LINK_FLAGS,
                *flags,
            )
    (folder / f"{name}Config.cmake").write_text(
        interface.fill(_CMAKE).replace("@libraries@", ";".join(flags))
    )


def _source(interface: Interface) -> str:
    name, first = interface.name, interface.builds[0].artefact.target
    lines = [
        f'#include "{name}.h"',
        f"#define PUBLIC(suffix) {name}_##suffix",
        f"#define STATUS(suffix) {name.upper()}_##suffix",
        (SOURCES / "problem.c").read_text(),
        f"static const Problem problems[] = {_braces(map(_problem, interface.kernels))};",
    ]
    if interface.on_cpu:
        lines += [shim.SOURCE.read_text(), *_cpu_tables(interface), (SOURCES / "cpu.c").read_text()]
    else:
        lines += [(SOURCES / f"{part}.c").read_text() for part in ("plan", first.architecture)]
        lines += [*_gpu_tables(interface), (SOURCES / "gpu.c").read_text()]
    for number in range(len(interface.kernels)):
        lines += [f"{each.declaration} {{ return {each.body}; }}" for each in interface.functions(number)]
    return "\n".join(lines) + "\n"


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _problem(kernel: Exported) -> str:
    """In the order of problem.c's fields."""
    problem = kernel.artefact.problem
    types, shapes = (problem.dtype, problem.w_dtype, problem.out_dtype), operand_shapes(problem).values()
    return _braces(
        [
            DIRECTIONS.index(problem.direction),
            _braces(_braces([f"'{np.dtype(each).kind}'", np.dtype(each).itemsize]) for each in types),
            _braces(len(shape) for shape in shapes),
            _braces(map(_braces, shapes)),
            problem.batch,
            result_channels(problem),
            problem.w_shape[0],
            math.prod(problem.w_shape) * np.dtype(problem.w_dtype).itemsize,
            int(problem.residual),
            {"relu": 1, "relu6": 6}.get(problem.activation or "", 0),
        ]
    )


def _cpu_tables(interface: Interface) -> list[str]:
    lines, rows = [], []
    for kernel in interface.builds:
        programs = []
        for entry in map(kernel.artefact.entries.get, ROLES):
            if isinstance(entry, Entry):
                lines.append(f"int32_t {entry.symbol}({', '.join(['void *'] * 6 + ['int64_t'] * 4)});")
                sizes = (
                    entry.phases,
                    entry.shared_bytes,
                    entry.thread_bytes,
                    0,
                    entry.x_step,
                    entry.out_step,
                )
            programs.append(_braces([entry.symbol, *sizes]) if isinstance(entry, Entry) else "{0}")
        rows.append(_braces([kernel.artefact.packed_bytes, *programs]))
    targets = [t for t in dict.fromkeys(k.artefact.target for k in interface.builds) if isinstance(t, Target)]
    needs = [_braces([f'"{t.name}"', "|".join([*(f"HAS_{flag}" for flag in t.needs), "0"])]) for t in targets]
    return [
        *lines,
        (SOURCES / "cpuid.c").read_text(),
        "typedef struct { size_t packed_bytes; Program run, pack, bias; } Build;",
        f"static const struct {{ const char *name; unsigned needs; }} targets[] = {_braces(needs)};",
        f"static const Build builds[] = {_braces(rows)};",
    ]


def _gpu_tables(interface: Interface) -> list[str]:
    lines, rows = [], []
    for number, kernel in enumerate(interface.kernels):
        label = f"{interface.name}_code{number}"
        lines.append(f'EMBED({label}, "{kernel.code}");')
        plans = [
            _plan(plan) if isinstance(plan, Plan) else "{0}"
            for plan in map(kernel.artefact.entries.get, ROLES)
        ]
        rows.append(_braces([label, kernel.artefact.packed_bytes, *plans]))
    return [*lines, f"static const Build builds[] = {_braces(rows)};"]


def _plan(plan: Plan) -> str:
    launches = []
    for launch in plan.launches:
        arguments = (
            _braces([a.operand, np.dtype(a.image_of).itemsize if a.image_of else 0]) for a in launch.arguments
        )
        fields = (
            f'"{launch.symbol}"',
            launch.grid,
            _braces(launch.block),
            len(launch.arguments),
            _braces(arguments),
        )
        launches.append(_braces(fields))
    return _braces([plan.shared_bytes, len(launches), f"(const Launch[]){_braces(launches)}"])


def _tvm_functions(interface: Interface) -> str:
    lines = [(SOURCES / "tvm.c").read_text()]
    for number, kernel in enumerate(interface.kernels):
        short = kernel.c_name.removeprefix(f"{interface.name}_")
        lines.append(f"TVM_FUNCTION({short}, {number}, call_whole)")
        if kernel.artefact.problem.direction != "backward_weight":
            lines += [
                f"TVM_FUNCTION({short}__{step}, {number}, call_{step})"
                for step in ("packed_bytes", "pack", "run")
            ]
    return "\n".join(lines) + "\n"


def _tvm_headers() -> Path:
    package = importlib.util.find_spec("tvm_ffi")
    if not package or not package.origin:
        raise SetupError("the format tvm needs the headers of apache-tvm-ffi, which is not installed")
    return Path(package.origin).with_name("include")
