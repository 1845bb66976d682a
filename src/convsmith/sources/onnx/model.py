"""An ONNX model with its functions inlined, its constants folded and its shapes inferred anew."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.sizes import Dim, Unknowns

from .extensions import standardize

LARGEST_FOLDED = 1 << 27  # elements
USUAL_SIZES = {1: 256, 2: 256}  # typical ones, by how many axes are symbolic; for more, 64
MOST_ROUNDS = 8  # of folding and inference, each of which can feed the other

Shapes = Mapping[str, Sequence[int]]  # by tensor; the first input's name may be ""


class Model:
    """`batch` sets the inputs' symbolic first axes, and `scale` then multiplies those.

    With `any_size` their other symbolic axes stay so, in `open_shapes`, and `shapes` gives typical sizes.
    """

    def __init__(
        self,
        data: bytes,
        name: str,
        folder: Path,
        shapes: Shapes,
        batch: int | None = None,
        scale: int = 1,
        any_size: bool = False,
    ) -> None:
        self.name, self._any_size, self._first_axes = name, any_size, dict[str, str]()
        self.unknowns, self.open_shapes = Unknowns(), dict[Any, tuple[Dim, ...]]()
        with _quietly():
            self.ir = _parsed(data, name, folder)
            self.graph = self.ir.graph
            self.inputs = list(self.graph.inputs)
            self.batched = [each for each in self.inputs if each.shape and not _is_size(each.shape[0])]
            self._set_shapes(shapes, batch, scale)
            if any_size and not self.open_shapes:
                raise ArgumentError(
                    f"any_size needs symbolic axes, but {name}'s inputs have none but the batch"
                )
            try:
                self._simplify()
            except Exception as error:  # onnx raises errors of many types
                raise ArgumentError(f"{name} is not a valid ONNX model: {_cause(error)}") from error

    @property
    def opset(self) -> int:
        return int(self.ir.opset_imports.get("", 1))

    @property
    def fixed_batch(self) -> int | None:
        """That of a model with no symbolic one, which its reshapes may depend on."""
        leading = [each.shape[0] for each in self.inputs if each.shape]
        return None if self.batched or not leading else int(leading[0])

    @property
    def has_halves(self) -> bool:
        return any(
            dtype_of(value) == "float16" for node in self.graph for value in node.inputs if value is not None
        )

    def external_files(self) -> list[Path]:
        tensors = (value.const_value for graph in self.ir.graphs() for value in graph.initializers.values())
        return sorted({Path(each.path) for each in tensors if isinstance(each, ir.ExternalTensor)})

    def _set_shapes(self, shapes: Shapes, batch: int | None, scale: int) -> None:
        """Shapes in the file may be left from other sizes. Only an unknown operator's are kept."""
        tensors = {value.name: value for node in self.graph.all_nodes() for value in node.outputs}
        for value in tensors.values():
            is_only_source = (
                value.producer().domain
                and not (shapes or self.batched or self._any_size)
                and _is_static(value.shape)
            )
            value.shape = value.shape if is_only_source else None
        inputs = {value.name: value for value in self.inputs}
        stated = {value: list(value.shape or ()) for value in self.inputs}
        for key, shape in shapes.items():
            value = (tensors | inputs).get(key or next(iter(inputs), ""))
            if value is None:
                raise ArgumentError(
                    f"a shape is given for {key!r}, but {self.name} has no such tensor; "
                    f"its inputs are {', '.join(inputs)}"
                )
            if value.shape is not None and len(value.shape) != len(shape):
                raise ArgumentError(
                    f"the shape given has {len(shape)} axes, "
                    f"but {value.name!r} of {self.name} has {len(value.shape)}"
                )
            value.shape = ir.Shape(shape)
        for key, value in inputs.items():
            sizes = list(value.shape or ())
            if value in self.batched and (_is_size(sizes[0]) or batch):
                sizes[0] = scale * (sizes[0] if _is_size(sizes[0]) else batch or 1)
                value.shape = ir.Shape(sizes)
            if self._any_size and not all(map(_is_size, stated[value][1:])):
                self._open(value, stated[value])
            elif symbolic := [axis for axis, size in enumerate(sizes) if not _is_size(size)]:
                names = [str(s) if _is_size(s) else getattr(s, "value", None) or "?" for s in sizes]
                shown, axes = "x".join(names), [f"{names[axis]} (axis {axis})" for axis in symbolic]
                advice = "--batch N" if symbolic == [0] else f"--input-shape {key}={shown}"
                advice += f", with a number for {' and '.join(axes)}"
                raise ArgumentError(
                    f"the input {key!r} of {self.name} has the symbolic shape {shown}; pass {advice}"
                )

    def _open(self, value: Any, stated: list[Any]) -> None:
        """Axes of one name have one size."""
        sizes, axes = list(value.shape), [i for i in range(1, len(stated)) if not _is_size(stated[i])]
        for axis in axes:
            own = f"{value.name}.shape[{axis}]"
            name = self._first_axes.setdefault(getattr(stated[axis], "value", None) or own, own)
            typical = sizes[axis] if _is_size(sizes[axis]) else USUAL_SIZES.get(len(axes), 64)
            sizes[axis] = self.unknowns.named(name, typical)
        self.open_shapes[value] = tuple(sizes)
        value.shape = ir.Shape([size if _is_size(size) else str(size) for size in sizes])

    def _simplify(self) -> None:
        limits = {"input_size_limit": LARGEST_FOLDED, "output_size_limit": LARGEST_FOLDED}
        for _ in range(MOST_ROUNDS):
            fold_constants(self.ir, onnx_shape_inference=True, should_fold=_should_fold, **limits)
            passes.RemoveUnusedNodesPass()(self.ir)
            if not (unknown := self._unknown_shapes()):
                return
            passes.ShapeInferencePass(check_type=False, strict_mode=False)(self.ir)
            if self._unknown_shapes() == unknown:
                return

    def _unknown_shapes(self) -> int:
        return sum(not _is_static(value.shape) for node in self.graph.all_nodes() for value in node.outputs)


def shape_of(value: Any) -> tuple[int, ...]:
    shape = value.const_value.shape if value.const_value is not None else value.shape
    if not _is_static(shape):
        raise UnsupportedError(f"the shape of {value.name!r} can't be inferred; --input-shape can give it")
    return tuple(shape)


def dtype_of(value: Any) -> str:
    kind = value.const_value.dtype if value.const_value is not None else value.dtype
    name = (kind or ir.DataType.UNDEFINED).name.lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def constant_of(value: Any) -> np.ndarray | None:
    """None if it is computed, or if its file is absent."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None or _is_absent(tensor) else np.asarray(tensor.numpy())


def attributes(node: Any) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def label(node: Any) -> str:
    return str(node.name or next((each.name for each in node.outputs), node.op_type))


def _parsed(data: bytes, name: str, folder: Path) -> Any:
    try:
        model = ir.from_proto(onnx.load_model_from_string(data))
        if not model.graph.outputs or not model.opset_imports:
            raise ValueError("it has no outputs or no opset")
    except Exception as error:  # protobuf and onnx raise errors of many types
        raise ArgumentError(f"{name} is a cut or damaged ONNX model: {_cause(error)}") from error
    ir.external_data.set_base_dir(model.graph, folder)
    for node in model.graph.all_nodes():
        node.name = label(node)  # before the passes make up names
    try:
        for function in model.functions.values():  # as ONNX Runtime does, the model's own opsets hold
            function.opset_imports.update(
                {k: v for k, v in model.opset_imports.items() if k in function.opset_imports}
            )
        for step in (passes.TopologicalSortPass, passes.InlinePass, passes.RemoveInitializersFromInputsPass):
            step()(model)
        standardize(model)
        passes.NameFixPass()(model)
    except Exception as error:
        raise ArgumentError(f"{name} is not a valid ONNX model: {_cause(error)}") from error
    return model


def _should_fold(node: Any) -> bool | None:
    """None leaves it to the library, which keeps quantized weights as they are."""
    if any(each is not None and _is_absent(each.const_value) for each in node.inputs):
        return False
    return True if node.op_type == "ConstantOfShape" else None


def _is_absent(tensor: Any) -> bool:
    return isinstance(tensor, ir.ExternalTensor) and not Path(tensor.path).is_file()


def _is_size(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _is_static(shape: Any) -> bool:
    return shape is not None and all(map(_is_size, shape))


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What the libraries would log, with its stack trace, becomes an error of ours where it matters."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("onnx_ir", "onnxscript"))}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
