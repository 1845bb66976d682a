"""Exports for aarch64, cross-built and run under QEMU."""

import platform

import pytest
from helpers import ROOT, python
from test_c_library import run

import convsmith as cs
from convsmith.compiler import records
from convsmith.compiler.request import make_request
from convsmith.schedules.cpu import ALGORITHMS

TARGET = "generic:aarch64"
SHAPES = {
    "depthwise": "g10mb2ic10ih6oc10kh3ph1",
    "narrow_groups": "g3mb2ic12ih5oc6kh3ph1",
    "input_lanes": "mb2ic10ih5oc3kh3ph1",
    "pointwise": "mb2ic6ih5oc10kh1",
    "first_layer": "mb2ic3ih7oc10kh3sh2ph1",
    "subpixel": "--dir=BWD_D mb2ic3ih9oc10kh4sh2ph1",
}


@pytest.fixture
def example_on_arm(tool, tmp_path):
    is_native = platform.machine() == "aarch64"
    compiler, launcher = ("cc", []) if is_native else (tool("aarch64-linux-gnu-gcc"), [tool("qemu-aarch64")])

    def printed(folder, name):
        flags = [f"-I{folder}", folder / f"lib{name}.a", "-static", "-pthread", "-lm"]
        run(compiler, folder / "example.c", *flags, "-o", tmp_path / "example")
        return run(*launcher, tmp_path / "example").stdout

    return printed


@pytest.mark.long
def test_each_algorithm(example_on_arm, tmp_path):
    """Records name the algorithms, so that one program holds them all."""
    wanted, path = {}, tmp_path / "records"
    for number, algorithm in enumerate(each for each in ALGORITHMS if each.name != "auto"):
        is_gradient = "forward" not in algorithm.directions
        shape = SHAPES.get(algorithm.name, f"mb2ic6ih5oc{10 + number}kh3ph1")
        other = ("f16", "bf16") if is_gradient else ("f16", "u8:s8:s32", "bf16", "s4:s4:s16", "u8:s8:f32")
        for dtype in ("f32", other[number % len(other)]):
            problem = cs.Problem.parse(f"--dt={dtype} {'--dir=BWD_W' * is_gradient} {shape}")
            kernel = cs.compile(problem, target=TARGET, algorithm=algorithm.name)
            machine, wanted[problem] = make_request(problem, TARGET).machine, algorithm.name
            where = (str(problem), "generic", machine.name, machine.threads)
            records.append(
                path, records.Record(*where, algorithm.name, algorithm.version, kernel.config, 1, final=True)
            )
    out = cs.export(list(wanted), tmp_path / "out", target=TARGET, records=path)
    assert {problem: kernel.algorithm for problem, kernel in cs.load(out).items()} == wanted
    assert example_on_arm(out, "kernels").count(": ok") == len(wanted) == 2 * (len(ALGORITHMS) - 1)


@pytest.mark.long
def test_a_network(example_on_arm, tmp_path):
    python(
        f"import runpy; runpy.run_path('{ROOT}/examples/make_model.py', run_name='__main__')",
        tmp_path / "m.onnx",
    )
    out = cs.export(cs.compile_network(tmp_path / "m.onnx", target=TARGET), tmp_path / "out", name="net")
    assert ": ok" in example_on_arm(out, "net")


def test_one_library_has_one_architecture(tmp_path):
    with pytest.raises(ValueError, match="expected one architecture"):
        cs.export([cs.Problem.parse("ic4ih5oc4kh1")], tmp_path / "out", target=f"avx2,{TARGET}")
