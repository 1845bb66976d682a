import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import Builder, assert_close, classifier, expected, feeds_for

import convsmith as cs
from convsmith.cli import main


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    onnx.save(classifier(), saved := tmp_path_factory.mktemp("model") / "classifier.onnx")
    return saved


@pytest.fixture(scope="module")
def folder(path):
    return cs.export(cs.compile_network(path), path.with_name("out"), target="host,generic", name="net")


def run_c(source, folder, program, *more):
    flags = ["-std=c99", "-Wall", "-Werror", "-Wno-unused-function", f"-I{folder}", *more]
    subprocess.run(["cc", *flags, source, folder / "libnet.a", "-pthread", "-lm", "-o", program], check=True)
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout


@pytest.mark.long
def test_each_target_loads(path, folder):
    for target in (None, "generic"):
        network = cs.load(folder, target=target).network
        feeds = feeds_for(network, 2)
        assert_close(network(**feeds), expected(path, feeds))
    with pytest.raises(cs.Error, match="holds no model"):
        cs.tune(network)


@pytest.mark.long
def test_the_standalone_loader(path, folder, tmp_path):
    script = (
        "import sys; sys.modules.update(convsmith=None, tvm=None, onnx=None); import net, numpy as np;"
        "np.savez(sys.argv[1], *net.load().network(np.ones((1, 3, 20, 20), 'float32')))"
    )
    subprocess.run([sys.executable, "-B", "-c", script, tmp_path / "y.npz"], cwd=folder, check=True)
    wanted = expected(path, {"image": np.ones((1, 3, 20, 20), "float32")})
    assert_close(list(np.load(tmp_path / "y.npz").values()), wanted)


def test_the_example(folder, tmp_path):
    assert run_c(folder / "example.c", folder, tmp_path / "a.out").count(": ok") == 2


def test_threads_batches_and_refusals_in_c(folder, tmp_path):
    assert run_c(Path(__file__).with_name("c") / "network_callers.c", folder, tmp_path / "a.out") == "ok\n"


def test_odd_names_types_and_an_operator_of_tvms(tmp_path):
    net = Builder()
    x, index = net.input('*/ "x"??/\n%s é', [3, 4]), net.input("class", [2], "int64")
    model = net.model(net.Sin(net.Gather(x, index)), net.Less(x, 0.0))
    folder = cs.export(cs.compile_network(model), tmp_path / "out", name="net")
    assert run_c(folder / "example.c", folder, tmp_path / "a.out").count(": ok") == 2


def test_the_commands(path, tmp_path, capsys):
    def result(command, *flags):
        assert main([command, str(path), "--network", "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    assert [row["status"] for row in result("verify")] == ["passed", "passed"]
    assert sum(step["share"] for step in result("explain")["steps"]) == pytest.approx(1)
    assert list(result("bench", "--against", "onnxruntime", "--rounds", 1)["peer_seconds"]) == ["onnxruntime"]
    assert result("export", "--out", tmp_path / "out")[0]["checked"]
    assert main(["verify", str(path), "--network", "--training"]) == 2
    assert "--training is for kernels" in capsys.readouterr().err


@pytest.mark.long
def test_the_tune_command(path, tmp_path):
    flags = ["--trials", "2", "--out", tmp_path / "out", "--report", tmp_path / "page.html", "--no-records"]
    assert main(["tune", str(path), "--network", *map(str, flags)]) == 0
    assert "HardSwish" in (tmp_path / "page.html").read_text()
    network = cs.load(tmp_path / "out").network
    assert_close(network(**feeds_for(network)), expected(path, feeds_for(network)))


def test_a_command_ends_by_counting_what_it_skipped(tmp_path, capsys):
    net = Builder()
    flat = net.conv(net.input("x", [1, 2, 5, 5]), 2, 2)
    deep = net.conv(net.input("y", [1, 2, 3, 3, 3, 3]), 2, 2, (1, 1, 1, 1))
    onnx.save(net.model(flat, deep), tmp_path / "model.onnx")
    assert main(["list", str(tmp_path / "model.onnx")]) == 0
    assert capsys.readouterr().err.endswith("1 convolution was skipped\n")


BAD_INDEX = """
#include <stdio.h>
#include "net.h"
int main(void) {
    float x[4] = {0}, y[1];
    int64_t i[] = {4};
    net_in inputs[] = {{"x", x}, {"i", i}};
    net_out outputs[] = {{net_output(0)->name, y}};
    net_network *network;
    int status = net_open(&network, 1);
    if (!status) status = net_run(network, 1, inputs, outputs, NULL, 1);
    printf("%d %s", status >= NET_BAD_INDEX, net_describe(status));
}
"""


def test_an_index_out_of_range_names_its_node_in_c(tmp_path):
    net = Builder()
    model = net.model(net.Gather(net.input("x", [4]), net.input("i", [1], "int64")))
    folder = cs.export(cs.compile_network(model), tmp_path / "out", name="net")
    (tmp_path / "caller.c").write_text(BAD_INDEX)
    assert (
        run_c(tmp_path / "caller.c", folder, tmp_path / "a.out") == "1 Gather 'n0' has an index out of range"
    )
