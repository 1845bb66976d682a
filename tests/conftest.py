import gc
import importlib.util
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Tests marked `long` run only with CONVSMITH_LONG=1."""
    if not os.environ.get("CONVSMITH_LONG"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_collection_finish():
    """Or each full garbage collection would walk all that TVM and PyTorch have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_files(tmp_path_factory):
    """The user's own cache and records are never read or written."""
    folder = tmp_path_factory.mktemp("private")
    os.environ["CONVSMITH_CACHE"] = str(folder / "cache")
    os.environ["CONVSMITH_RECORDS"] = str(folder / "records.jsonl")
    os.environ["CONVSMITH_TRUST_TIMINGS"] = "1"  # tests run side by side, and none depends on a time


@pytest.fixture(autouse=True)
def same_threads():
    import convsmith as cs

    cs.set_num_threads(2)


@pytest.fixture(scope="session")
def missing():
    """Skips a test for want of a tool; but CI installs them all, so there it fails."""
    give_up = pytest.fail if os.environ.get("CONVSMITH_REQUIRE_TOOLS") else pytest.skip
    return lambda name: give_up(f"{name} is not installed")


@pytest.fixture(scope="session")
def tool(missing):
    return lambda name: shutil.which(name) or missing(name)


@pytest.fixture(scope="session")
def torch(missing):
    return importlib.import_module("torch") if importlib.util.find_spec("torch") else missing("torch")


@pytest.fixture(scope="session")
def opencl(missing):
    from convsmith.core.errors import SetupError
    from convsmith.runtime.gpu.opencl import own_queue
    from convsmith.runtime.gpu.target import GpuTarget

    if GpuTarget("opencl").missing():
        missing("an OpenCL device")
    try:
        own_queue("").load(b"kernel void nothing() {}")
    except SetupError:
        missing("a PoCL that knows this CPU")
    return importlib.import_module("pyopencl")


@pytest.fixture(scope="session")
def nvcc(missing):
    from convsmith.core.errors import SetupError
    from convsmith.targets.gpu.nvcc import find_nvcc

    try:
        return find_nvcc()
    except SetupError:
        return missing("nvcc")


@pytest.fixture(scope="session")
def _cuda_double(tool, tmp_path_factory):
    from cuda_double import Double

    tool("g++")
    return Double(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def double(_cuda_double, monkeypatch, tmp_path):
    """CUDA's compiler, driver and device, all stood in for."""
    monkeypatch.setenv("CONVSMITH_CACHE", str(tmp_path / "cache"))
    _cuda_double.install(monkeypatch)
    yield _cuda_double
    gc.collect()  # device memory is freed while the driver is still there
    _cuda_double.forget_the_device()
