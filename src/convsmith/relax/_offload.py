"""A Relax pass that puts a module's convolutions on convsmith's kernels."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from convsmith.api.networks import machine_for
from convsmith.compiler import building, kernels
from convsmith.compiler.installation import require_tvm
from convsmith.compiler.records import Records
from convsmith.compiler.request import Request, make_request
from convsmith.core.problem import result_channels
from convsmith.export.writer import write_tvm_object

from ._patterns import Match, matches


@tvm.ir.transform.module_pass(opt_level=0, name="convsmith.Offload")
class Offload:
    """Replaces float32 convolutions, with the bias, residual sum and activation behind them.

    Their code is attached to the module, so stock TVM builds, exports and reloads it without convsmith.
    """

    def __init__(self, target: str = "host", records: Records = None) -> None:
        require_tvm()
        self._machine, self._records = machine_for(target), records

    def transform_module(self, module: Any, context: Any) -> Any:
        functions = {name: f for name, f in module.functions_items() if _is_plain(f)}
        found = [match for function in functions.values() for match in matches(function)]
        requests = {m.problem: make_request(m.problem, self._machine, records=self._records) for m in found}
        if not found:
            return module
        building.build_all(requests.values())
        requests = {problem: _named(request) for problem, request in requests.items()}
        rewriter, result = (
            _Rewriter(module, {m.result: (m, requests[m.problem]) for m in found}),
            module.clone(),
        )
        for name, function in functions.items():
            result[name] = relax.analysis.remove_all_unused(rewriter.visit_expr(function))
        with tempfile.TemporaryDirectory(prefix="convsmith-") as scratch:
            write_tvm_object(list(requests.values()), path := Path(scratch, "kernels.o"))
            code = tvm.runtime.load_static_library(str(path), sorted(rewriter.called))
        return result.with_attr("external_mods", [*(module.attrs or {}).get("external_mods", []), code])


def _is_plain(function: Any) -> bool:
    """Others are on their way to another back end."""
    return isinstance(function, relax.Function) and not {"Codegen", "Composite"} & set(function.attrs.keys())


def _named(request: Request) -> Request:
    digest = building.build(request).folder.name[:16]
    return dataclasses.replace(request, problem=request.problem._named(f"convsmith_{digest}"))


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: Any, found: dict[Any, tuple[Match, Request]]) -> None:
        super().__init__(module)
        self._found, self.called = found, set[str]()

    def visit_var_binding_(self, binding: Any) -> None:
        if binding.var in self._found:
            binding = relax.VarBinding(binding.var, self._call(*self._found[binding.var]))
        super().visit_var_binding_(binding)

    def _call(self, match: Match, request: Request) -> Any:
        """Constant weights are packed now, if the kernel runs here; others at each call."""
        name, channels = str(request.problem.name), result_channels(match.problem)
        bias = np.zeros(channels, "float32") if match.bias is None else match.bias
        w, bias = (
            match.w.transpose(match.w_order)
            if isinstance(match.w, np.ndarray)
            else relax.op.permute_dims(match.w, match.w_order),
            bias.ravel() if isinstance(bias, np.ndarray) else relax.op.reshape(bias, [channels]),
        )
        constants = [w, bias]
        if all(isinstance(each, np.ndarray) for each in constants) and not request.machine.target.missing():
            name, constants = f"{name}__run", [kernels.kernel_for(request).bind(w, bias)._packed]
        given = [relax.const(np.ascontiguousarray(c)) if isinstance(c, np.ndarray) else c for c in constants]
        self.called.add(name)
        residual = [] if match.residual is None else [match.residual]
        call = relax.call_dps_packed(name, [match.x, *given, *residual], match.result.ty)
        return self.builder_.normalize(call)
