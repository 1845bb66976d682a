"""GPU targets through the public calls: on an OpenCL device, and CUDA's against a double of the driver."""

import importlib
import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_double import aligned, fake_cupy
from helpers import assert_close, python, random

import convsmith as cs
from convsmith.cli import main
from convsmith.ops import reference

PROBLEM = cs.Problem((2, 8, 7, 7), (12, 4, 3, 3), padding=1, groups=2, name="layer")
X, W = random(*PROBLEM.x_shape), random(*PROBLEM.w_shape)
EXPECTED = reference.sums(PROBLEM, X, W)
SETTINGS = {"padding": 1, "groups": 2}
WITHOUT_TVM = "import sys; sys.modules.update(dict.fromkeys(['tvm', 'convsmith', 'torch']))\n"


@pytest.fixture
def on_device(opencl):
    queue = opencl.CommandQueue(opencl.create_some_context(interactive=False))
    return lambda array: importlib.import_module("pyopencl.array").to_device(queue, array)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.long
def test_all_functions_match_pytorch_on_opencl(opencl, torch, dtype):
    x, w, bias = (torch.from_numpy(a.astype(dtype)) for a in (X, W, random(12)))
    wide = [a.double().requires_grad_() for a in (x, w, bias)]
    y = torch.nn.functional.conv2d(*wide, stride=2, **SETTINGS)
    dy = torch.from_numpy(random(*y.shape, dtype=dtype))
    dx, dw, db = torch.autograd.grad(y, wide, dy.double())
    options, bound = {"stride": 2, "target": "opencl", **SETTINGS}, 2e-5 if dtype == "float32" else 2e-3
    assert_close(cs.conv(x, w, bias, **options), y.detach(), bound)
    assert_close(cs.conv_backward_data(dy, w, x.shape, **options), dx, bound)
    assert_close(cs.conv_transpose(dy, w, **options), dx, bound)
    got = cs.conv_backward_weight(x, dy, w.shape, with_bias=True, **options)
    assert got[0].dtype == x.dtype
    cs.conv_backward_weight(x, dy, w.shape, with_bias=True, alpha=2, beta=-3, out=got, **options)
    assert_close(got[0], -dw, 3 * bound)
    assert_close(got[1], -db, 3 * bound)


@pytest.mark.long
def test_empty_batch_on_opencl(opencl):
    assert cs.conv(X[:0], W, target="opencl", **SETTINGS).shape == (0, 12, 7, 7)
    dy = np.empty((0, 12, 7, 7), "float32")
    dw, db = cs.conv_backward_weight(X[:0], dy, W.shape, target="opencl", with_bias=True, **SETTINGS)
    assert (dw.shape, dw.any(), db.any()) == (W.shape, False, False)


def test_opencl_arrays_stay_on_their_device(on_device):
    x, bound = on_device(X), cs.compile(PROBLEM, target="opencl").bind(on_device(W))
    y = bound(x)
    assert (type(y), y.queue) == (type(x), x.queue)
    assert_close(y.get(), EXPECTED)
    out = on_device(np.zeros((3, 12, 7, 7), "float32"))
    bound(on_device(np.concatenate([X, X]))[2:], out=out[1:])
    assert_close(out.get()[1:], EXPECTED)
    assert not out.get()[0].any()
    with pytest.raises(TypeError, match="target is a CPU"):
        cs.conv(x, W, **SETTINGS)


def test_opencl_calls_from_several_threads(opencl):
    bound = cs.compile(PROBLEM, target="opencl").bind(W)
    with ThreadPoolExecutor(4) as pool:
        for factor, y in enumerate(pool.map(lambda factor: bound(X * np.float32(factor)), range(16))):
            assert_close(y, factor * EXPECTED)


def test_a_pocl_older_than_the_cpu_is_named_as_the_cause(opencl, monkeypatch):
    def build(*args, **options):
        raise opencl.RuntimeError("clBuildProgram failed: error: unknown target CPU 'generic'")

    monkeypatch.setattr(opencl.Program, "build", build)
    with pytest.raises(cs.Error, match=r"PoCL is older than the CPU.*OCL_ICD_VENDORS"):
        cs.conv(X[:, :, 1:], W, target="opencl", **SETTINGS)


def test_opencl_device_is_chosen_by_number_or_name(opencl):
    name = opencl.get_platforms()[0].name[:8]
    for target in ("opencl:0", f"opencl:{name}"):
        assert_close(cs.conv(X, W, target=target, **SETTINGS), EXPECTED)
    with pytest.raises(ValueError, match=r"no OpenCL device matches '99'.* 0: "):
        cs.compile(PROBLEM, target="opencl:99")


@pytest.mark.parametrize(
    ("target", "advice"), [("opencl", "pip install pyopencl"), ("cuda", "NVIDIA GPU|nvidia-smi")]
)
@pytest.mark.long
def test_without_a_device_it_builds_and_says_what_to_install(nvcc, target, advice):
    program = f"""
        import sys; sys.modules["pyopencl"] = None
        import numpy as np, convsmith as cs, pytest
        kernel = cs.compile(cs.Problem((1, 4, 9), (4, 4, 3)), target={target!r})
        with pytest.raises(cs.Error, match={advice!r}):
            kernel(np.ones((1, 4, 9), "f"), np.ones((4, 4, 3), "f"))
    """
    python(program, CUDA_VISIBLE_DEVICES="")


@pytest.mark.long
def test_opencl_commands(opencl, tmp_path, capsys):
    common = ["g8mb1ic8ih9oc8kh3", "--target", "opencl", "--records", str(tmp_path / "records")]

    def run(*words):
        assert main([*words, *common, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (tuned,) = run("tune", "--trials", "6", "--out", str(tmp_path / "out"))
    (explained,) = run("explain", "--source")
    assert (explained["config"], explained["tuned"]) == (tuned["config"], True)
    assert f"reqd_work_group_size{tuple(explained['launches'][0]['block'])}" in explained["source"]
    assert {row["status"] for row in run("verify")} == {"passed"}
    assert run("bench", "--against", "none", "--rounds", "1")[0]["share_of_limit"] > 0
    script = WITHOUT_TVM + f"import runpy; runpy.run_path({str(tmp_path / 'out/check_gpu.py')!r})"
    assert "ok, error" in python(script).stdout
    assert next(iter(cs.load(tmp_path / "out", target="opencl:0").values())).config == tuned["config"]


def test_cuda_launch_follows_the_plan_and_frees_its_memory(double):
    kernel, before = cs.compile(PROBLEM, target="cuda"), double["live_allocations"]
    assert kernel.target == "cuda:sm_90"
    assert_close(kernel(X, W), EXPECTED)
    (launch,) = kernel._artefact.entries["run"].launches
    assert double.last_launch().sizes == (launch.grid, 1, 1, *launch.block)
    assert double["live_allocations"] == before + 1  # the packed weights, until a later call waits
    assert_close(kernel(X, W), EXPECTED)
    assert double["live_allocations"] == before + 1


def test_cupy_arrays_run_in_place_on_the_current_stream(double, monkeypatch):
    cupy = fake_cupy(stream=0x7F00_0000_1234)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    x, w, bias = (cupy.ndarray(aligned(a)) for a in (X, W, np.zeros(12, "float32")))
    copies = double["copies"]
    y = cs.conv(x, w, bias, target="cuda", **SETTINGS)
    launch = double.last_launch()
    assert (launch.stream, launch.arguments[0], launch.arguments[2]) == (
        0x7F00_0000_1234,
        x.data.ptr,
        y.data.ptr,
    )
    assert double["copies"] == copies
    assert_close(y.host, EXPECTED)
    misaligned = cupy.ndarray(aligned(np.append(np.float32(0), X))[1:].reshape(X.shape))
    assert_close(cs.conv(misaligned, w, target="cuda", **SETTINGS).host, EXPECTED)
    with pytest.raises(ValueError, match="out overlaps"):
        cs.conv(x, W[:8], target="cuda", out=x, **SETTINGS)


def test_pytorch_tensors_run_in_place_on_the_current_stream(double, torch, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "device", types.SimpleNamespace(index=0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=77))
    x = torch.tensor(X).contiguous(memory_format=torch.channels_last)
    y = cs.conv(x, torch.tensor(W), target="cuda", **SETTINGS)
    launch = double.last_launch()
    assert (launch.stream, launch.arguments[0], launch.arguments[2]) == (77, x.data_ptr(), y.data_ptr())
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y.numpy(), EXPECTED)


def test_cuda_errors_are_named(double):
    kernel = cs.compile(PROBLEM, target="cuda")
    double["next_launch_fails"] = 1
    with pytest.raises(cs.Error, match="cuLaunchKernel failed with CUDA_ERROR_LAUNCH_FAILED"):
        kernel(X, W)
    assert_close(kernel(X, W), EXPECTED)
    with pytest.raises(cs.Error, match="GPU 0 is sm_90, and can't run target cuda:sm_100"):
        cs.conv(X, W, target="cuda:sm_100", **SETTINGS)
    with pytest.raises(ValueError, match="sm_75 or later"):
        cs.compile(PROBLEM, target="cuda:sm_60")


@pytest.mark.long
def test_cuda_export_checks_itself_without_tvm(double, tmp_path):
    gradient = cs.Problem.parse("--dir=BWD_W --dt=f16 mb4ic16ih8oc16kh3")
    cs.export([PROBLEM, gradient], tmp_path / "out", target="cuda:sm_80")
    script = WITHOUT_TVM + f"import runpy; runpy.run_path({str(tmp_path / 'out/check_gpu.py')!r})"
    rows = [
        json.loads(line)
        for line in python(script, "--json", LD_LIBRARY_PATH=str(double.folder)).stdout.splitlines()
    ]
    assert [(row["algorithm"], row["seconds"] > 0) for row in rows] == [
        ("gemm", True),
        ("tensor_cores", True),
    ]


@pytest.mark.parametrize("sm", [75, 80, 90])
@pytest.mark.long
def test_cuda_exports_without_a_gpu(nvcc, tmp_path, sm):
    cs.export([PROBLEM], tmp_path / "out", target=f"cuda:sm_{sm}")
    assert (tmp_path / "out/kernels_layer.fatbin").read_bytes()[:4] == bytes.fromhex("50ed55ba")
    assert cs.load(tmp_path / "out")["layer"].target == f"cuda:sm_{sm}"


def test_cuda_source_compiles_on_its_own(nvcc, tmp_path):
    (tmp_path / "kernel.cu").write_text(cs.compile(PROBLEM, target="cuda:sm_80").source())
    assert (
        subprocess.run([nvcc, "-arch=sm_80", "--ptx", "kernel.cu"], cwd=tmp_path, check=False).returncode == 0
    )
