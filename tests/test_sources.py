"""Batch files, logs and ONNX models, as people bring them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_close, python, random
from onnx import TensorProto, helper, numpy_helper

import convsmith as cs
from convsmith.cli import main
from convsmith.sources.reading import read_sources

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
LAST, FIRST = {"layout": "channels_last"}, {"layout": "channels_first"}
LOG = """\
Epoch 1: loss 0.5 # not ours
onednn_verbose,v1,info,oneDNN v3.7.1
onednn_verbose,v1,primitive,create:cache_miss,cpu,convolution,jit:avx2,forward_inference,,,,mb1_ic9oc9_iw9ow9kw1sw1dw0pw0,1
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:uni,undef,\
src:f32::blocked:ab::f0 dst:f32::blocked:ba::f0,,,8x8,0.1
[12:00] onednn_verbose,v1,1.7e12,primitive,exec,cpu,convolution,jit:avx2,forward_training,\
src:f32::blocked:acdb::f0 \
wei:f32:a:blocked:Acdb8a::f0 bia:undef::undef::: dst:f32::blocked:acdb::f0,attr-post-ops:sum+eltwise_relu,\
alg:convolution_direct,mb1_ic3oc8_ih9oh5kh3sh2dh0ph1_iw9ow5kw3sw2dw0pw1,0.2
dnnl_verbose,exec,cpu,convolution,x,forward_inference,src_u8::blocked:acdb:f0 wei_s8::blocked:ab:f0 \
dst_s32::blocked:acdb:f0,,alg:convolution_direct,g2mb4_ic4oc4_iw9ow7kw3sw1dw0pw0,0.2
mkldnn_verbose,exec,convolution,jit:avx2,backward_weights,fsrc:nChw8c,alg:convolution_direct,mb2_g1ic8oc8_ih4oh4kh1sh1dh0ph0,1
onednn_verbose,exec,cpu,deconvolution,x,forward_inference,src_f32::blocked:abc:f0,,alg:deconvolution_direct,mb1_ic4oc6_iw5ow10kw2sw2dw0pw0,1
onednn_verbose,exec,cpu,convolution,x,forward_inference,src_bf16::blocked:a:f0 wei_bf16::blocked:a:f0 \
dst_bf16::blocked:a:f0,,alg:convolution_direct,mb1_ic4oc6_iw5ow5kw1sw1dw0pw0,1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 2 -c 8 -H 9 -W 7 -k 4 -y 3 -x 1 \
-p 1 -q 0 -u 2 -v 1 -l 1 -j 1 -m conv -g 2 -F 6 -t 1
   MIOpenDriver conv -n 1 -c 4 -H 5 -W 5 -k 6 \
-y 3 -x 3 -u 2 -v 2 -Y 1 -X 1 -m trans -F 1 --in_layout NCHW | tee log
MIOpenDriver conv -n 1 -c 2 --spatial_dim 3 --in_d 4 -H 5 -W 5 -k 2 --fil_d 2 --dilation_d 2 -F 1
MIOpenDriver convbfp16 -n 1 -F 1
MIOpenDriver convfp8 -n 1
MIOpenDriver bnorm -n 1
"""
IN_LOG = [
    "--activation=relu --residual mb1ic3ih9oc8kh3sh2ph1",
    "--dt=u8:s8:s32 g2mb4ic4iw9oc4kw3",
    "--dir=BWD_W mb2ic8ih4oc8kh1",
    "--dir=BWD_D mb1ic6iw10oc4kw2sw2",
    "--dir=BWD_D --dt=f16 g2mb2ic8ih9iw7oc4kh3kw1sh2sw1ph1pw0",
    "--dir=BWD_W --dt=f16 g2mb2ic8ih9iw7oc4kh3kw1sh2sw1ph1pw0",
    "--dir=BWD_D --layout=channels_first mb1ic6ih12oc4oh5kh3sh2ph0",
    "mb1ic2id4ih5iw5oc2kd2kh3kw3dd1",
    "--dt=bf16 mb1ic4iw5oc6kw1",
    "--dt=bf16 mb1ic3ih32oc32kh3",
]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()).encode(),
    ],
)
def test_logs_in_any_dress(tmp_path, encode):
    (tmp_path / "log.onnx").write_bytes(encode(LOG * 2))
    workload = read_sources([str(tmp_path / "log.onnx")], LAST)
    assert workload.counts == {cs.Problem.parse(descriptor): 2 for descriptor in IN_LOG}
    assert ["convfp8" in reason for reason in workload.skipped] == [True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("MIOpenDriver conv -n many", r"--batchsize \(-n\) is 'many'"),
        ("MIOpenDriver conv -n 1 -c", "-c lacks its value"),
        ("MIOpenDriver conv -c 3 -g 2", "-g is 2"),
        ("dnnl_verbose,exec,cpu,convolution,x,forward_inference,,,,mb1_ic4oc6_iw5ow5kw1", "cut or garbled"),
    ],
)
def test_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "log").write_text(f"hello\n\n{line}\n")
    with pytest.raises(ValueError, match=f"log:3: .*{cause}"):
        read_sources([str(tmp_path / "log")], LAST)


def read(tmp_path, content):
    (tmp_path / "file").write_text(content)
    return read_sources([str(tmp_path / "file")], LAST)


def counted(*descriptors):
    return Counter(map(cs.Problem.parse, descriptors))


LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv "
MIOPEN = LOGGED + "-n 2 -c 16 -H 20 -W 20 -k 24 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -m conv -g 1 -F 1 -t 1"
ONEDNN = "onednn_verbose,v1,primitive,exec,cpu,convolution,x,forward_inference,,,,mb2_ic16oc24_ih20kh3ph1,0.5"
WHOLE = "mb2ic16ih20oc24kh3ph1"


@pytest.mark.parametrize("line", [MIOPEN, ONEDNN])
@pytest.mark.parametrize("after", ["", "\0\0\0\0", "\n"])
def test_a_line_cut_anywhere_is_never_another_problem(tmp_path, line, after):
    for end in range(1, len(line)):
        workload = read(tmp_path, f"{line}\n{line[:end]}{after}")
        assert set(workload.counts) == set(counted(WHOLE))
        if end > line.index("conv") + 11 and sum(workload.counts.values()) == 1:
            assert "file:2: " in workload.skipped[0]


@pytest.mark.parametrize("line", [MIOPEN, ONEDNN])
@pytest.mark.parametrize("log", ["{0}\n\0{0}\n", "{0}\0\n{0}", "\0\0\0\0\0{0}\n{0}\n\0", "{0}\n{0:.90}{0}\n"])
def test_a_damaged_log_gives_its_whole_lines(tmp_path, line, log):
    workload = read(tmp_path, log.format(line))
    assert (workload.counts, len(workload.skipped)) == (counted(WHOLE, WHOLE), 1)


@pytest.mark.parametrize(
    ("log", "descriptors"),
    [
        (f"{MIOPEN.replace('LogCmd', 'LogCmdFind')}\n{MIOPEN}", [WHOLE]),
        (MIOPEN.replace(LOGGED, "MIOpenDriver: conv "), [WHOLE]),
        (f"{MIOPEN}\nMIOpenDriver conv --in_height 56", [WHOLE]),
        (
            LOGGED + "-n 1 -c 8 -H 5 -W 5 -k 4 -y 2 -x 2 -u 2 -v 2 -m trans -g 2 -F 1 -t 1",
            ["--dir=BWD_D g2mb1ic8ih10oc8kh2sh2"],
        ),
        ("MIOpenDriver conv -n 1 -H 16 -W 15 -u 2 -v 2 -z same -F 1", ["mb1ic3ih16iw15oc32kh3kw3sh2sw2pw1"]),
        ("MIOpenDriver conv -n 1 -p 1 -q 1 -z valid -F 1 -V 0 -i 9", ["mb1ic3ih32oc32kh3"]),
    ],
)
def test_miopen_as_its_driver_reads_it(tmp_path, log, descriptors):
    assert read(tmp_path, log + "\n").counts == counted(*descriptors)


PLAIN, INT8 = "ic4ih8oc4kh3", "--dt=u8:s8:u8"


@pytest.mark.parametrize(
    ("batch", "flags", "skipped"),
    [
        ("--attr-post-ops=,relu,tanh", ["", "--activation=relu"], 1),
        (
            "--attr-post-ops=sum+clip:0:6.0, \\\n # why\n  swish:1",
            ["--residual --activation=relu6", "--activation=silu"],
            0,
        ),
        ("--dir=fwd_i,\\\n bwd_d --dt=f16 \\\n --stag=abx,axb", ["--dt=f16", "--dt=f16 --dir=BWD_D"], 0),
        ("--dt=f32,bf16:bf16:f32,f8_e5m2,u8:s8:f32", ["", "--dt=u8:s8:f32"], 2),
        ("--dt=f16 --mb=7 --dt= --mb= --attr-post-ops=abs --attr-post-ops=", [""], 0),
        (
            f"{INT8} --attr-scales=src:common:2+wei:per_oc,dst:per_oc --attr-zero-points=dst:common:1",
            [INT8],
            1,
        ),
        (f"--attr-scales=src:common:2 {PLAIN} --reset --cfg=u8s8u8", [INT8], 1),
        ("--match=.*oh6kh3ph0 ic4ih8oc4kh1 --dt=f64 ic4ih8oc4kh5 --dt=f32", [""], 0),
        ("--cpu-isa-hints=prefer_ymm --attr-fpmath=tf32 --global-skip-impl=ref -v5", [""], 0),
        (f"--attr-rounding-mode=dst:stochastic {PLAIN} --reset", [""], 1),
    ],
)
def test_batch_files_as_benchdnn_reads_them(tmp_path, batch, flags, skipped):
    workload = read(tmp_path, f"{batch} {PLAIN}")
    assert (workload.counts, len(workload.skipped)) == (counted(*(f"{f} {PLAIN}" for f in flags)), skipped)


def test_the_last_of_a_repeated_key_holds(tmp_path):
    with pytest.warns(UserWarning, match="ic twice"):
        assert read(tmp_path, "ic9ih8oc4kh3ic4").counts == counted(PLAIN)


@pytest.mark.long
def test_log_that_pytorch_really_prints(torch, tmp_path):
    program = """
    import torch
    x = torch.ones(2, 16, 20, 20, requires_grad=True)
    torch.nn.Conv2d(16, 32, 3, stride=2, padding=1, dilation=2, groups=2)(x).sum().backward()
    """
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    (tmp_path / "log").write_text(python(program, ONEDNN_VERBOSE="1").stdout)
    expected = {
        cs.Problem.parse(f"--dir={d} g2mb2ic16ih20oc32kh3sh2ph1dh1") for d in ("FWD_I", "BWD_D", "BWD_W")
    }
    assert set(read_sources([str(tmp_path / "log")], LAST).counts) == expected


@pytest.mark.parametrize(("name", "layers"), [("resnet50", 53), ("shufflenet", 49)])
def test_light_models(name, layers, tmp_path, capsys):
    path = str(shutil.copy(LIGHT / f"light_{name}.onnx", tmp_path / "no suffix"))
    assert main(["list", path, "--json", "--training", "--batch", "4"]) == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)
    assert (sum(row["count"] for row in rows), printed.err) == (3 * layers, "")
    assert {row["x_shape"][0] for row in rows} == {4}
    assert rows[0]["x_shape"] == [4, 224, 224, 3]


def save_model(path, nodes, x_shape, kind=TensorProto.FLOAT, **constants):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", kind, x_shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], kind, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), path)
    return str(path)


def small_network(path, x_shape):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], auto_pad="SAME_LOWER", strides=[2, 2]),
        helper.make_node("Clip", ["a", "zero", "six"], ["b"]),
        helper.make_node("Conv", ["b", "w"], ["c"], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["c"], ["d"]),
        helper.make_node("Add", ["c", "d"], ["e"]),
        helper.make_node("Conv", ["e", "w"], ["f"], pads=[1, 1, 1, 1]),
        helper.make_node("Sigmoid", ["f"], ["g"]),
        helper.make_node("Mul", ["f", "g"], ["h"]),
    ]
    return save_model(path, nodes, x_shape, w=random(4, 4, 3, 3), zero=np.float32(0), six=np.float32(6))


def test_symbolic_sizes_and_fused_activations(tmp_path):
    path = small_network(tmp_path / "model", ["batch", 4, "height", 8])
    with pytest.raises(
        ValueError, match=r"symbolic shape 2x4xheightx8; pass --input-shape x=2x4xheightx8.*axis 2"
    ):
        read_sources([path], FIRST | {"mb": "2"})
    first, second, third = read_sources([path], FIRST, {"": (2, 4, 6, 8)}).counts
    assert (first.x_shape, first.padding) == ((2, 4, 6, 8), ((1, 0), (1, 0)))
    assert [problem.activation for problem in (first, second, third)] == ["relu6", None, "silu"]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_model_quantized_by_onnx_runtime(tmp_path, form):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": random(1, 4, 8, 8)}])

        def get_next(self):
            return next(self.batches, None)

    source, path = small_network(tmp_path / "float.onnx", ["batch", 4, 8, 8]), tmp_path / "quantized.onnx"
    options = {
        "quant_format": quantization.QuantFormat[form],
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(source, path, Reader(), **options)
    workload = read_sources([str(path)], FIRST | {"mb": "1"})
    assert (sum(workload.counts.values()), workload.skipped) == (3, [])
    assert {(p.dtype, p.w_dtype, p.out_dtype) for p in workload.counts} == {("uint8", "int8", "uint8")}


def test_what_cannot_run_or_be_read_is_named(tmp_path):
    conv = [helper.make_node("Conv", ["x", "w"], ["y"], name="wide")]
    path = save_model(tmp_path / "model", conv, [1, 4, 8], TensorProto.DOUBLE, w=np.ones((4, 4, 3)))
    with pytest.raises(ValueError, match="wide: the operands are float64"):
        read_sources([path], FIRST)
    Path(path).write_bytes(Path(path).read_bytes()[:60])
    with pytest.raises(ValueError, match="cut or damaged ONNX model"):
        read_sources([path], FIRST)


@pytest.mark.long
def test_onnx_node_tests(tmp_path):
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import conv, convinteger, convtranspose, qlinearconv  # noqa: F401

    operators = {"Conv", "ConvInteger", "ConvTranspose", "QLinearConv"}
    cases = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in operators]
    assert {case.model.graph.node[0].op_type for case in cases} == operators and len(cases) >= 20
    for case in cases:
        onnx.save(case.model, tmp_path / "model")
        (problem,) = read_sources([str(tmp_path / "model")], FIRST).counts
        ((inputs, (expected,)),), kind = case.data_sets, case.model.graph.node[0].op_type
        operands, quant = inputs, None
        if kind == "ConvInteger":
            operands, quant = (
                inputs[:2],
                cs.Quant(**dict(zip(("x_zero_point", "w_zero_point"), inputs[2:], strict=False))),
            )
        if kind == "QLinearConv":
            names = (
                "x",
                "x_scale",
                "x_zero_point",
                "w",
                "w_scale",
                "w_zero_point",
                "y_scale",
                "y_zero_point",
            )
            named = dict(zip(names, inputs, strict=False))
            operands = [named.pop("x"), named.pop("w"), *inputs[8:]]
            quant = cs.Quant(**named)
        got = cs.compile(problem, fast_math=False)(*operands, quant=quant)
        assert got.dtype == expected.dtype, case.name
        assert_close(got.astype("float64"), expected, 0 if quant else 1e-6)
