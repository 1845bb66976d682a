"""Holds networks, and each operator that TVM defines for one, to ONNX Runtime with its optimizer off."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from convsmith.core.errors import CheckError, SetupError, UnsupportedError
from convsmith.core.graph import Graph, Node
from convsmith.core.hardware import host_target, this_machine
from convsmith.runtime.network import Network, made_up_ports

from .building import Builders, Weights
from .cache import executable
from .planning import Choices, Planner, Reading

FLOAT_BOUND = 1e-3
HALF_BOUND = 1e-2  # the reference rounds between its nodes too
QUANTIZED_BOUND = 5e-2  # a rounding that falls the other way changes all that follows by a step


def run_in_onnx_runtime(
    model: bytes, inputs: Mapping[str, np.ndarray], folder: Path | None = None
) -> list[np.ndarray]:
    try:
        import onnxruntime
    except ImportError as error:
        raise SetupError(
            "checking a network needs ONNX Runtime; run `pip install 'convsmith[onnx]'`"
        ) from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        4,
    )
    options.add_session_config_entry("session.x64quantprecision", "1")  # its sums would saturate without VNNI
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder or ".")
    )
    try:
        return list(
            onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, dict(inputs))
        )
    except Exception as error:  # it raises errors of many types
        reason = " ".join(str(error).split())[:300]
        raise CheckError(f"ONNX Runtime, the reference, can't run it: {reason}") from error


def error_bound(reading: Reading) -> float:
    if any(node.kind == "quantize" for node in reading.graph.nodes):
        return QUANTIZED_BOUND
    return HALF_BOUND if reading.has_halves else FLOAT_BOUND


def largest_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """As a share of each output's largest finite value. Values that are not finite must be the same."""
    errors = [0.0]
    for own, right in zip(found, expected, strict=True):
        own, right = np.asarray(own, "float64"), np.asarray(right, "float64")
        finite = np.isfinite(right)
        if own.shape != right.shape or not np.array_equal(own[~finite], right[~finite], equal_nan=True):
            return np.inf
        gap, scale = (
            np.abs(each[finite]).max(initial=0) for each in (own - np.where(finite, right, 0), right)
        )
        errors.append(np.inf if np.isnan(gap) else gap / (scale or 1))
    return float(max(errors))


def require_close(
    network: Network, inputs: Mapping[str, np.ndarray], expected: Sequence[np.ndarray], bound: float
) -> float:
    if (error := largest_error(network(**inputs), expected)) > bound:
        raise CheckError(
            f"the network for {network.target} differs from ONNX Runtime by {error:.2g} of the largest "
            f"output; allowed {bound}"
        )
    return error


def require_right_definitions(planner: Planner) -> None:
    """Relax's importer misreads some forms of some operators, silently. So each is tried alone."""
    distinct = {node["model"].SerializeToString(): node for node in planner.foreign}
    faults = [
        "{} {!r} ({})".format(*n.origins[0], fault)
        for model, n in distinct.items()
        if (fault := _fault(n, model))
    ]
    if faults:
        raise UnsupportedError(
            f"{planner.reading.name} has nodes that convsmith can't run: {'; '.join(faults)}"
        )


def _fault(node: Node, model: bytes) -> str | None:
    names = [each.name for each in node["model"].graph.input]
    inputs = tuple(
        Node("input", (), x.shape, x.dtype, {"name": n}) for n, x in zip(names, node.inputs, strict=True)
    )
    reading, weights = Reading("", Graph(inputs, {"y": node.changed(inputs)}), [], [], []), Weights()
    with Builders() as builders:
        program = Planner(lambda _: reading).program(
            Choices(this_machine(host_target(), 1)), weights, builders
        )
    loaded = executable(program, weights.block())
    *given, result = made_up_ports(program)
    trials = [_varied(given, least) for least in (1, 0, -1)]  # divisors, indices, and indices from the end
    fills = [0, *[np.inf, -np.inf, np.nan] * node.origins[0][0].startswith("Is")]
    trials += [[np.full_like(x, fill) if x.dtype.kind == "f" else x for x in given] for fill in fills]
    trials, failures = [trial for trial in trials if _is_safe(node, trial)], []
    for trial in trials:
        try:
            expected = run_in_onnx_runtime(model, dict(zip(names, trial, strict=True)))
        except CheckError as error:
            failures.append(str(error))
            continue
        loaded.run([*trial, result], program.batch or 1)
        if largest_error([result], expected) > FLOAT_BOUND / 10:
            return "TVM's definition gives other results than ONNX Runtime"
    return failures[0] if failures and len(failures) == len(trials) else None


def _varied(inputs: Sequence[np.ndarray], least: int) -> list[np.ndarray]:
    """Wide integers, which are 0 or 1, begin at `least` instead. At the lowest, floats are whole, to tie."""
    wide = [x.dtype.kind in "iu" and x.itemsize > 1 and (least >= 0 or x.dtype.kind == "i") for x in inputs]
    whole = [np.rint(x) if x.dtype.kind == "f" and least < 0 else x for x in inputs]
    return [
        np.array(x * (2 if least > 0 else 1) + least if is_wide else x, x.dtype)
        for x, is_wide in zip(whole, wide, strict=True)
    ]


def _is_safe(node: Node, inputs: Sequence[np.ndarray]) -> bool:
    """An integer division by 0 would end the process."""
    divides = node.origins[0][0] in ("Div", "Mod") and not node.dtype.startswith("float")
    return not divides or all(each.all() for each in inputs[-1:])
