"""NaNs and infinities go through each of our own operators as they do through eager PyTorch's."""

import numpy as np
import pytest
from drawn import seeds
from onnx_models import Builder

import convsmith as cs

torch = pytest.importorskip("torch")
F = torch.nn.functional

UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Round"
UNARY += " Sigmoid Sin Sinh Sqrt Tan Tanh Elu Celu Selu Mish Softplus Softsign HardSwish"
BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div, "Max": torch.maximum}
BINARY |= {"Min": torch.minimum, "Less": torch.lt, "GreaterOrEqual": torch.ge, "Equal": torch.eq}
REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
}
REDUCTIONS |= {"ReduceProd": torch.prod, "ReduceLogSumExp": torch.logsumexp}


def pairs(net, x, y):
    """Yields each result's name with its value in PyTorch."""
    for name in UNARY.split():
        yield getattr(net, name)("x"), (getattr(torch, name.lower(), None) or getattr(F, name.lower()))(x)
    for name, function in BINARY.items():
        yield getattr(net, name)("x", "y"), function(x, y)
        yield getattr(net, name)("x", "x"), function(x, x)
        yield getattr(net, name)("x", 0.0), function(x, torch.tensor(0.0))
    for name, function in REDUCTIONS.items():
        for axis in (1, 3):
            yield getattr(net, name)("x", [axis]), function(x, axis, keepdim=True)
    yield net.Clip("x", -1.0, 1.0), x.clamp(-1, 1)
    yield net.Sign("x"), x.where(x.isnan(), x.sign())  # PyTorch alone gives 0 for a NaN
    yield net.LeakyRelu("x", alpha=0.0), F.leaky_relu(x, 0.0)
    yield net.HardSigmoid("x", alpha=1 / 6), F.hardsigmoid(x)
    yield net.Gelu("x"), x * (1 + (x / 2**0.5).erf()) / 2
    yield net.Softmax("x"), x.softmax(-1)
    yield net.LogSoftmax("x"), x.log_softmax(-1)
    yield net.ArgMax("x", axis=3), x.argmax(3, keepdim=True)
    yield net.ArgMin("x", axis=3), x.argmin(3, keepdim=True)
    yield net.TopK("x", [3], outputs=2)[0], x.topk(3).values
    yield net.CumSum("x", np.array(3)), x.cumsum(3)
    yield net.MaxPool("x", kernel_shape=[3, 3], pads=[1] * 4), F.max_pool2d(x, 3, 1, 1)
    yield net.AveragePool("x", kernel_shape=[2, 2]), F.avg_pool2d(x, 2, 1)
    yield net.LayerNormalization("x", np.ones(11)), F.layer_norm(x, [11])
    yield net.MatMul("x", net.Transpose("y", perm=[0, 1, 3, 2])), x @ y.mT
    yield net.Resize("x", "", [1.0, 1, 2, 2]), F.interpolate(x, scale_factor=2)


@pytest.mark.long
@pytest.mark.parametrize("seed", seeds(1, 1))
def test_every_operator(seed):
    net = Builder(seed)
    x, y = net.normal(2, 1, 9, 6, 11).astype("float32")
    for each in (x, y):
        each.flat[net.rng.choice(each.size, 24, replace=False)] = [np.nan, np.inf, -np.inf, 0] * 6
    x[0, 0, 0] = -np.inf
    net.input("x", x.shape), net.input("y", y.shape)
    names, wanted = zip(*pairs(net, torch.from_numpy(x), torch.from_numpy(y)), strict=True)
    network = cs.compile_network(net.model(*names))
    assert network._plan.is_one_program
    operators = {node.output[0]: node.op_type for node in net.nodes}
    results = zip(names, network(x, y), wanted, strict=True)
    assert not [
        operators[name] for name, own, right in results if not np.allclose(own, right, 1e-3, 1e-4, True)
    ]
