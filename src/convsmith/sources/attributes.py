"""What a kernel can do of oneDNN's attributes, as benchdnn and the logs spell them."""

import math
import re
from collections.abc import Sequence

from convsmith.core.elements import QUANTIZED_TYPES
from convsmith.core.problem import Problem, fusable_activations, is_quantized

# With alpha and beta, or None where oneDNN doesn't use them.
_ACTIVATIONS: Sequence[tuple[str, float | None, float | None, str]] = (
    ("relu", 0, None, "relu"),
    ("relu", 0.01, None, "leaky_relu"),
    ("bounded_relu", 6, None, "relu6"),
    ("clip", 0, 6, "relu6"),
    ("clip_v2", 0, 6, "relu6"),
    ("hardswish", 1 / 6, 0.5, "hardswish"),
    ("hardswish", 0, 0, "hardswish"),  # it had no parameters before oneDNN 3
    ("logistic", None, None, "sigmoid"),
    ("swish", 1, None, "silu"),
    ("gelu_erf", None, None, "gelu"),
)
_ONE_VALUE, _FOR_EACH_CHANNEL = ("common", "host_scalar", "0"), ("per_oc", "per_dim_0", "1", "3")


def fused(post_ops: str, problem: Problem) -> tuple[dict[str, str], list[str]]:
    """The flags for the leading post-ops that the problem's kernel can do, and the post-ops that are left."""
    left, flags = [each for each in re.split("[+;]", post_ops) if each], {}
    can_add = problem.direction == "forward" and not is_quantized(problem)
    if can_add and left and re.fullmatch(r"sum(:1(\.0*)?(:0)?)?", left[0]):
        flags["residual"], left = "true", left[1:]
    if left and (activation := _activation(left[0])) in fusable_activations(problem):
        flags["activation"], left = activation, left[1:]
    return flags, left


def _activation(post_op: str) -> str:
    name, *given = post_op.removeprefix("eltwise_").split(":")
    try:
        numbers = [*map(float, given), *(0, 0, 1)[len(given) :]]  # alpha, beta and a scale
    except ValueError:
        return ""
    for known, alpha, beta, ours in _ACTIVATIONS:
        pairs = zip((alpha, beta, 1), numbers, strict=False)
        if name == known and all(a is None or math.isclose(a, b, rel_tol=1e-5) for a, b in pairs):
            return ours
    return ""


def beyond_quant(listed: str, problem: Problem, *, are_scales: bool) -> list[str]:
    """The scales or zero points that a `Quant` can't hold. The others are a call's arguments."""
    takes: dict[str, Sequence[str]] = {}
    is_requantized = problem.out_dtype in QUANTIZED_TYPES
    if is_quantized(problem) and (not are_scales or is_requantized or problem.out_dtype == "float32"):
        is_summed_over = are_scales and problem.direction == "backward_data"
        takes = {"src": _ONE_VALUE, "wei": _ONE_VALUE + _FOR_EACH_CHANNEL * (not is_summed_over)}
        takes |= {"src0": _ONE_VALUE, "dst": _ONE_VALUE * is_requantized}
    entries = (each.split(":") for each in listed.split("+") if each)
    return [":".join(each) for each in entries if [*each, ""][1] not in takes.get(each[0], ())]
