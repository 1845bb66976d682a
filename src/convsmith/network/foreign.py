"""Operators that we don't define come from TVM's own definitions, through Relax's ONNX importer."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from convsmith.core.errors import UnsupportedError
from convsmith.core.graph import Graph, Node, constant
from convsmith.targets.cpu.plain import refusal


def defined_by_tvm(graph: Graph) -> tuple[Graph, list[str]]:
    """Each foreign node becomes one for each TIR function that it takes. Also why any can't."""
    refusals = []

    def rule(node: Node, _: Node) -> Node | None:
        try:
            return functions_of(node) if node.kind == "foreign" else None
        except UnsupportedError as error:
            refusals.append("{} {!r} ({})".format(*node.origins[0], error))
            return None

    return graph.rewritten(rule), refusals


def functions_of(node: Node) -> Node:
    module = _imported(node["model"])
    main = module["main"]
    values: dict[Any, Any] = dict(zip(main.params, node.inputs, strict=True))

    def value(expression: Any) -> Any:
        if isinstance(expression, relax.Tuple):
            return [value(each) for each in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return value(expression.tuple_value)[expression.index]
        if isinstance(expression, tvm.ir.Constant) and hasattr(expression.value, "numpy"):
            return constant(expression.value.numpy())
        if isinstance(expression, tvm.ir.Call):
            return _called(module, expression, value)
        if expression not in values:
            raise UnsupportedError("TVM's definition has sizes that are known only at run time")
        return values[expression]

    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        values[binding.var] = value(binding.value)
    result = value(main.body.body)
    if not isinstance(result, Node) or (result.shape, result.dtype) != (node.shape, node.dtype):
        raise UnsupportedError("TVM's definition gives another shape or type than ONNX's")
    return result


def _imported(model: Any) -> Any:
    steps = relax.transform
    lowering = (steps.DecomposeOpsForInference(), steps.LegalizeOps(), steps.DeadCodeElimination())
    with _silenced():
        try:
            return tvm.transform.Sequential(lowering)(from_onnx(model))
        except Exception as error:  # TVM raises errors of many types
            reason = (str(error).strip().splitlines() or [type(error).__name__])[-1][:160]
        gc.collect()  # the importer's unfinished builder complains as it goes
    raise UnsupportedError(f"TVM can't define it: {reason}")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The importer prints advice for its own developers, from Python and from C++."""
    with (
        warnings.catch_warnings(action="ignore"),
        open(os.devnull, "w") as sink,
        contextlib.redirect_stdout(sink),
    ):
        stderr = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _called(module: Any, call: Any, value: Any) -> Node | list[Node]:
    if getattr(call.op, "name", "") != "relax.call_tir":
        raise UnsupportedError("TVM's definition needs its runtime")
    function, inputs = module[call.args[0]], tuple(value(call.args[1]))
    if reason := refusal(function):
        raise UnsupportedError(reason)
    text = tvm.ir.save_json(function)
    results = [
        Node("foreign", inputs, tuple(map(int, each.shape)), str(each.dtype), {"function": text, "result": i})
        for i, each in enumerate(function.params[len(inputs) :])
    ]
    return results if len(results) > 1 else results[0]
