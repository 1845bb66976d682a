"""ONNX's own node tests, with every input but the first made a constant: right or refused, never wrong."""

import collections
import functools
import warnings

import numpy as np
import onnx
import pytest
from drawn import SEEDS
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import convsmith as cs

OUR_OWN = """
    Conv ConvTranspose Gemm MatMul MaxPool AveragePool GlobalAveragePool GlobalMaxPool Add Sub Mul Div Relu
    LeakyRelu PRelu Clip Sigmoid Tanh HardSigmoid HardSwish Gelu Erf Elu Selu Softplus Mish Concat Split
    Slice Pad Resize Reshape Transpose DepthToSpace BatchNormalization LayerNormalization GroupNormalization
    InstanceNormalization Softmax QuantizeLinear DequantizeLinear QLinearConv QLinearMatMul
""".split()  # noqa: SIM905
SOME_OF_TVMS = ["ArgMax", "Floor", "Sin", "Tile", "Trilu"]


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    by_operator = collections.defaultdict(list)
    for case in collected:
        arrays = [each for side in case.data_sets[0] for each in side]
        if len(case.model.graph.node) == 1 and all(isinstance(a, np.ndarray | np.generic) for a in arrays):
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def is_right(case):
    """False if it is refused."""
    model, (inputs, wanted) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    for described, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), described.name))
    del model.graph.input[1:]
    try:
        found = cs.compile_network(model)(*map(np.asarray, inputs[:1]))
    except cs.Error:
        return False
    for own, right in zip(found, wanted, strict=True):
        assert (own.shape, own.dtype) == (right.shape, right.dtype), case.name
        np.testing.assert_allclose(own, right, rtol=1e-3, atol=1e-5, err_msg=case.name)
    return True


@pytest.mark.long
def test_one_case_of_each_named_operator():
    refused = [name for name in [*OUR_OWN, *SOME_OF_TVMS] if not any(map(is_right, cases()[name]))]
    assert not refused


@pytest.mark.long
def test_cases_of_all_operators():
    """Each seed takes one case in 16, so CONVSMITH_SEEDS=0:16 takes them all."""
    right = set()
    for operator, listed in cases().items():
        drawn = [case for seed in SEEDS[:16] for case in listed[5 * seed % 16 :: 16]]
        right |= {operator for case in drawn if is_right(case)}
    assert len(right) >= 70
