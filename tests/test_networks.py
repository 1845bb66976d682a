import os
import pickle
import threading

import numpy as np
import onnx
import pytest
from helpers import python
from onnx_models import Builder, assert_close, checked, classifier, expected, feeds_for, kernels_of
from onnxruntime import quantization

import convsmith as cs
from convsmith.network.memory import arena_bytes, lifetimes, plan_arena
from convsmith.network.recipe import Recipe


@pytest.fixture(scope="module")
def model():
    return classifier()


@pytest.mark.parametrize("target", ["host", "generic"])
def test_a_classifier(model, target):
    network = checked(model, target=target)
    assert network.inputs["image"].shape == (1, 3, 20, 20)
    assert [port.shape for port in network.outputs.values()] == [(1, 5), (1, 16, 10, 10)]
    assert all(word in network.summary() for word in ("HardSwish", "share", "%"))


@pytest.mark.parametrize(("built", "given"), [(1, 3), (2, 1), (2, 5)])
def test_any_batch_runs_without_a_new_build(model, built, given):
    network = cs.compile_network(model, input_shapes={"image": (built, 3, 20, 20)})
    feeds = feeds_for(network, given)
    assert_close(network(feeds["image"]), expected(model, feeds))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_batch_whose_images_mix_is_not_cut_up(batch):
    net = Builder()
    network = checked(net.model(net.Softmax(net.input("x", [batch, 5]), axis=0)))
    with pytest.raises(cs.Error, match="for which it was built"):
        network(np.zeros((4, 5), "float32"))


def test_calls_at_once(model):
    network = cs.compile_network(model)
    feeds = [feeds_for(network, batch) for batch in (1, 2, 3)]
    results = [[] for _ in feeds]

    def call(feed, found):
        found += [network(**feed) for _ in range(30)]

    callers = [threading.Thread(target=call, args=pair) for pair in zip(feeds, results, strict=True)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, callers))
    for feed, found in zip(feeds, results, strict=True):
        wanted = expected(model, feed)
        assert len(found) == 30
        for each in found:
            assert_close(each, wanted)


def test_a_large_batch_runs_across_images_with_the_same_bits_at_any_thread_count():
    net = Builder()
    model = net.model(net.conv(net.Relu(net.conv(net.input("x", ["N", 8, 48, 48]), 8, 16)), 16, 8, (1, 1)))
    network = checked(model, input_shapes={"x": (6, 8, 48, 48)})
    assert network._plan.programs[0].runs > 1 and network.inputs["x"].shape[0] == 6
    x = feeds_for(network, 23)["x"]
    alone = np.concatenate([network(image[None])[0] for image in x])
    for threads in (1, 2, 7):
        cs.set_num_threads(threads)
        assert np.array_equal(network(x)[0], alone)


@pytest.mark.parametrize("is_exported", [False, True])
def test_another_process_unpickles_a_network(model, is_exported, tmp_path):
    network = cs.compile_network(model)
    network = cs.load(cs.export(network, tmp_path / "out")).network if is_exported else network
    feeds = feeds_for(network)
    (tmp_path / "call").write_bytes(pickle.dumps((network, feeds, network(**feeds))))
    python(
        f"import pickle; network, feeds, wanted = pickle.load(open({str(tmp_path / 'call')!r}, 'rb'))\n"
        "assert all((a == b).all() for a, b in zip(network(**feeds), wanted, strict=True))"
    )


def test_no_step_only_moves_data():
    net = Builder()
    x = net.conv(net.Pad(net.input("x", [1, 3, 12, 12]), [0, 0, 1, 1] * 2), 3, 16, pads=[0] * 4)
    left, right = net.Split(x, axis=1, num_outputs=2, outputs=2)
    right = net.Add(net.conv(net.Relu(right), 8, 8), left)
    x = net.Transpose(net.conv(net.Concat(left, right, axis=1), 16, 8, (1, 1)), perm=[0, 2, 3, 1])
    x = net.Transpose(net.Gelu(net.MatMul(x, net.normal(8, 16))), perm=[0, 3, 1, 2])
    assert kernels_of(checked(net.model(x))).count("map") <= 1  # `left` is in two wholes


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_quantized_models_stay_in_8_bits(form, tmp_path):
    net = Builder(opset=17)
    x = net.Relu(net.conv(net.input("x", [1, 3, 12, 12]), 3, 16))
    x = net.MaxPool(net.Add(net.conv(x, 16, 16, group=16), x), kernel_shape=[2, 2], strides=[2, 2])
    x = net.Flatten(net.GlobalAveragePool(net.Concat(net.conv(x, 16, 8, (1, 1)), x, axis=1)))
    onnx.save(net.model(net.Gemm(x, net.normal(10, 24), net.normal(10), transB=1)), tmp_path / "float.onnx")

    class Samples:
        feeds = iter({"x": net.normal(1, 3, 12, 12).astype("float32")} for _ in range(4))

        def get_next(self):
            return next(self.feeds, None)

    options = {
        "quant_format": quantization.QuantFormat[form],
        "activation_type": quantization.QuantType.QUInt8,
    }
    path = tmp_path / "int8.onnx"
    quantization.quantize_static(tmp_path / "float.onnx", path, Samples(), reduce_range=True, **options)
    recipe = checked(path, share=0.02)._recipe
    steps = recipe.planner().steps(recipe.choices)
    assert {step.operands[-1].dtype for step in steps[:-1]} == {"uint8"}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_both_terms_of_a_quantized_sum_pass_in_8_bits(dtype):
    """Scales that are powers of two make every step exact, ties included."""
    net, least = Builder(), np.iinfo(dtype).min

    def rounded(x, scale, zero):
        coding = scale, np.array(least + zero, dtype)
        return net.DequantizeLinear(net.QuantizeLinear(x, *coding), *coding)

    def conv(x):
        return net.Conv(x, net.DequantizeLinear(net.rng.integers(-9, 9, (40, 8, 1, 1), "int8"), 0.125))

    x = rounded(net.input("x", [1, 8, 9, 9]), 0.25, 121)
    model = net.model(
        rounded(net.Add(rounded(conv(x), 0.0625, 99), rounded(conv(x), 0.125, 130)), 0.125, 101)
    )
    recipe = Recipe.of(checked(model, share=0))
    first, second = (each for each in recipe.planner().steps(recipe.choices) if each.fusion)
    assert first.operands[-1].dtype == dtype
    assert second.fusion.y.formula.operators.count("round_small") == 2


def test_a_large_result_reuses_memory_only_once_nothing_refers_to_it():
    net = Builder()
    network = cs.compile_network(net.model(net.Expand(net.input("x", [1, 4096]), [2100, 4096])))
    (first,) = network(np.ones((1, 4096), "float32"))
    address, corner = first.ctypes.data, memoryview(first[-1, -2:])
    del first
    (second,) = network(np.full((1, 4096), 2, "float32"))
    assert corner.tolist() == [1, 1] and second.ctypes.data != address
    del corner
    (third,) = network(np.full((1, 4096), 3, "float32"))
    assert third.ctypes.data == address and (third == 3).all() and (second == 2).all()


@pytest.mark.long
def test_a_model_whose_sums_onnx_runtime_would_saturate_exports(tmp_path):
    net, one = Builder(opset=17), np.float32(1)
    x, w = net.input("x", [1, 16, 4, 4], "uint8"), np.full((4, 16, 3, 3), 127, "int8")
    y = net.QLinearConv(x, one, np.uint8(0), w, one, np.int8(0), np.float32(2e4), np.uint8(0))
    network = cs.load(cs.export(cs.compile_network(net.model(y)), tmp_path / "out")).network
    assert (network(np.full((1, 16, 4, 4), 255, "uint8"))[0] == round(144 * 255 * 127 / 2e4)).all()


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 128), ("int8", -128), ("uint8", 127)])
def test_only_weights_with_a_zero_point_take_room_for_more_passes(dtype, zero):
    net, rng, limits = Builder(opset=17), np.random.default_rng(0), np.iinfo(dtype)
    x = rng.integers(0, 256, (1, 256, 3, 3), "uint8")
    w = rng.integers(limits.min, limits.max + 1, (256, 256, 1, 1), dtype)
    y = net.ConvInteger(net.input("x", list(x.shape), "uint8"), w, np.uint8(3), np.array(zero, dtype))
    network = cs.compile_network(net.model(y))
    assert (
        network(x)[0] == np.einsum("nihw,oi->nohw", x.astype(int) - 3, w[..., 0, 0].astype(int) - zero)
    ).all()
    if network._plan.target.dot("uint8") and zero in (0, 128):
        assert network._plan.programs[0].packed_bytes < 1.2 * w.nbytes


def test_the_arena_is_near_the_live_tensors():
    net = Builder()
    x, skips = net.input("x", [1, 8, 32, 32]), []
    for _ in range(3):
        skips.append(x := net.conv(net.conv(x, 8, 24), 24, 8))
        x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    for skip in reversed(skips):
        x = net.conv(net.Concat(net.Resize(x, "", [1.0, 1, 2, 2]), skip, axis=1), 16, 8)
    recipe = cs.compile_network(net.model(net.Identity("x")))._recipe
    steps = type(recipe)(recipe.model.of(net.model(x), {}), recipe.choices).planner().steps(recipe.choices)
    lives, offsets = lifetimes(steps), plan_arena(steps)
    for time in range(len(steps)):
        spans = sorted((offsets[b], offsets[b] + b.bytes) for b in lives if time in lives[b])
        assert all(first[1] <= second[0] for first, second in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    most = max(sum(b.bytes for b in lives if time in lives[b]) for time in range(len(steps)))
    assert arena_bytes(offsets) <= 1.25 * most


def test_changed_external_weights_are_noticed(tmp_path):
    path = tmp_path / "model.onnx"
    for seed in (1, 2):
        net = Builder(seed)
        model = net.model(net.conv(net.input("x", [1, 8, 6, 6]), 8, 8))
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        checked(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(cs.Error, match="weights, which is missing"):
        cs.compile_network(path)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_external_weights_behind_links(link, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    net = Builder()
    model = net.model(net.conv(net.input("x", [1, 8, 6, 6]), 8, 8))
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        link(blobs / name, snapshot / name)
    checked(snapshot / "model.onnx")


def test_weights_outside_the_models_folder_are_not_read(tmp_path):
    net = Builder()
    model = net.model(net.Add(net.input("x", [4]), net.normal(4)))
    (tmp_path / "secret").write_bytes(bytes(16))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../secret")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(cs.Error, match="outside the model's folder"):
        cs.compile_network(tmp_path / "model" / "model.onnx")


def test_weights_in_a_constant_node_are_part_of_the_caches_key(tmp_path):
    for seed in (1, 2):
        net = Builder(seed)
        w = net.Constant(value=onnx.numpy_helper.from_array(net.normal(8, 8, 1, 1).astype("float16"), "w"))
        model = net.model(net.Conv(net.input("x", [1, 8, 2, 2]), net.Cast(w, to=1)))
        wanted, path = (
            expected(model, feeds := {"x": np.ones((1, 8, 2, 2), "float32")}),
            tmp_path / f"{seed}/m.onnx",
        )
        path.parent.mkdir()
        onnx.save(
            model, path, save_as_external_data=True, location="w", size_threshold=0, convert_attribute=True
        )
        assert_close(cs.compile_network(path)(**feeds), wanted)


def test_a_changed_plan_in_the_cache_is_not_used(tmp_path, monkeypatch):
    net = Builder()
    model = net.model(net.Softmax(net.input("x", [2, 9])))
    monkeypatch.setenv("CONVSMITH_CACHE", str(tmp_path))
    checked(model)
    (plan,) = tmp_path.glob("networks/*/plan.json")
    plan.write_text(plan.read_text().replace('"arena_bytes": ', '"arena_bytes": 1'))
    assert checked(model).workspace_bytes == cs.compile_network(model, records=False).workspace_bytes


def test_an_output_that_is_listed_twice():
    net = Builder()
    y = net.Relu(x := net.input("x", [2, 3]))
    assert len(checked(net.model(y, y, net.Neg(x)))(np.ones((2, 3), "float32"))) == 3


def test_a_cast_to_half_and_back_rounds():
    net = Builder()
    checked(net.model(net.Sub(x := net.input("x", [2, 9]), net.Cast(net.Cast(x, to=10), to=1))))


def test_an_index_out_of_range_is_an_error_that_names_its_node():
    net = Builder()
    network = cs.compile_network(
        net.model(net.Gather(net.input("x", ["N", 4]), net.input("i", [2], "int64"), axis=1))
    )
    x = np.arange(8, dtype="float32").reshape(2, 4)
    assert network(x, np.array([-1, 0]))[0].tolist() == [[3, 0], [7, 4]]
    with pytest.raises(cs.Error, match="Gather 'n0' has an index out of range"):
        network(x, np.array([4, 0]))


def test_images_that_affect_each_other_run_at_any_batch():
    net = Builder()
    x = net.input("x", ["N", 3, 5])
    network = cs.compile_network(
        model := net.model(net.Sub(x, net.ReduceMean(x, [0])), net.Slice(x, [0], [2], [0]))
    )
    for batch in (1, 4, 3, 9):
        feeds = feeds_for(network, batch)
        assert_close(network(**feeds), expected(model, feeds))


def test_a_cut_or_cyclic_model(model, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(model.SerializeToString()[:2000])
    with pytest.raises(cs.Error, match=r"cut\.onnx.*cut"):
        cs.compile_network(tmp_path / "cut.onnx")
    net = Builder()
    cyclic = net.model(net.Relu(net.Add(net.input("x", [4]), "x")))
    cyclic.graph.node[0].input[1] = cyclic.graph.node[1].output[0]
    with pytest.raises(cs.Error, match="cycl"):
        cs.compile_network(cyclic)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"picture": np.zeros((1, 3, 20, 20), "float32")}, "'picture' is not an input.* image"),
        ({}, "'image' is missing"),
        ({"image": np.zeros((1, 3, 21, 20), "float32")}, r"has shape \(1, 3, 21, 20\); expected \(1, 3, 20"),
        ({"image": np.zeros((1, 3, 20, 20))}, "float64.*float32"),
    ],
)
def test_a_wrong_input(model, given, message):
    with pytest.raises(cs.Error, match=message):
        cs.compile_network(model)(**given)


@pytest.mark.long
def test_tuning_keeps_it_right_and_its_records_serve_later(tmp_path):
    net = Builder()
    x = net.conv(net.Relu(net.conv(net.input("x", [1, 8, 12, 12]), 8, 32, (1, 1))), 32, 32, group=32)
    network = cs.compile_network(model := net.model(x), records=tmp_path / "records.jsonl")
    results = cs.tune(network, trials=3)
    assert sum(each.trials for each in results) >= 6
    assert not any(each.failures for each in results)
    later = checked(model, records=tmp_path / "records.jsonl")
    assert [step.config for step in later._plan.steps] == [step.config for step in network._plan.steps]
    assert_close(network(**feeds_for(network)), expected(model, feeds_for(network)))


def test_a_sum_of_results_under_different_views():
    net = Builder()
    a, b = (net.conv(x, 4, 4) for x in [net.input("x", [1, 4, 4, 4])] * 2)
    flat = net.Reshape(net.Relu(net.Flatten(b)), [1, 4, 4, 4])
    checked(net.model(net.Add(net.Transpose(a, perm=[0, 3, 1, 2]), b), net.Mul(flat, a)))
