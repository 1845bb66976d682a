"""One expression, at one iteration of the unrolled loops, as C."""

import math

import numpy as np

from convsmith.core import index as ix

from ..nest import Choice, Constant, Expression, Let, Load, Memory, Name, Operation, Tests
from .dialect import Dialect, Value
from .scope import NEVER, Scope

_ARITHMETIC = {"Add": "({} + {})", "Sub": "({} - {})", "Mul": "({} * {})"}
_SCALAR = _ARITHMETIC | {
    "Div": "({} / {})",
    "LT": "({} < {})",
    "GT": "({} > {})",
    "EQ": "({} == {})",
    "Select": "({} ? {} : {})",
    "if_then_else": "({} ? {} : {})",
    "Min": "({0} < {1} ? {0} : {1})",
    "Max": "({0} > {1} ? {0} : {1})",
    "fabs": "fabs({})",
    "BitwiseXor": "({} ^ {})",
    "BitwiseAnd": "({} & {})",
    "LShift": "({} << {})",
}


class Expressions:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.out = dialect, dialect.out
        self._named: dict[Name, Value] = {}

    def value(self, node: Expression, scope: Scope) -> Value:
        if isinstance(node, Constant):
            return self._constant(node.dtype, node.value)
        if isinstance(node, Load):
            return self._load(node, scope)
        if isinstance(node, Choice):
            return self._choice(node, scope)
        if isinstance(node, Name):
            return self._named[node]
        if isinstance(node, Let):
            self._named[node.name] = self.name(self.value(node.value, scope))
            return self.value(node.body, scope)
        assert isinstance(node, Operation)  # no schedule for a GPU makes a typed number
        return self._operation(node, [self.value(arg, scope) for arg in node.args], scope.lanes)

    def name(self, value: Value) -> Value:
        kind = self.dialect.type(value.dtype, value.lanes)
        names = (part if part.isidentifier() else self.out.named(kind, part) for part in value.parts)
        return value._replace(parts=tuple(names))

    def _constant(self, dtype: str, number: float) -> Value:
        text = f"{np.float32(number)!s}f" if "float" in dtype else str(int(number))
        text = f"({text})" if number < 0 else text
        return Value(dtype, (text if dtype in ("float32", "int32") else self.dialect.convert(text, dtype),))

    def _load(self, node: Load, scope: Scope) -> Value:
        offset, guards = scope.offset(node.memory, node.offset), scope.open_tests(scope.guards)
        if guards == NEVER:
            return self._constant(node.dtype, 0)
        if guards is not None:
            if scope.is_uniform(offset):
                return self._scalar_load(node.memory, offset, guards)
            first = scope.first_of_neighbours(offset)
            if first is not None and self.dialect.can_move(node.memory, first, scope.lanes):
                return self.dialect.load(node.memory, first, scope.lanes, self.out.condition(guards))
        return self._lane_by_lane(node, scope)

    def _scalar_load(self, memory: Memory, offset: ix.Index, guards: Tests) -> Value:
        width = self.dialect.whole_vectors.get(memory.name, 1)
        if width == 1 or (lane := ix.remainder(offset, width)).terms:
            return self.dialect.load(memory, offset, 1, self.out.condition(guards))
        # So that the tests of a vector's channels read alike, and it is loaded once.
        shared = (
            ix.quotient(each, math.gcd(width, *(weight for _, weight in each.terms))) for each in guards
        )
        vector = self.dialect.load(
            memory, offset.shifted(-lane.constant), width, self.out.condition(tuple(shared))
        )
        return Value(memory.dtype, (self.dialect.lanes_of(vector, width)[lane.constant],))

    def _choice(self, node: Choice, scope: Scope) -> Value:
        tests = scope.open_tests(node.tests)
        if tests == NEVER:
            return self.value(node.otherwise, scope)
        if tests is None:
            return self._lane_by_lane(node, scope)
        then = self.value(node.then, scope.guarded_by(node.tests))
        if not tests or is_padded_load(node):
            return then
        condition, otherwise = self.out.condition(tests), self.value(node.otherwise, scope)
        if lanes := then.lanes or otherwise.lanes:
            a, b = (self.dialect.vector(each, lanes) for each in (then, otherwise))
            return Value(node.dtype, (f"({condition} ? {a} : {b})",), lanes)
        choice = Operation(node.dtype, "Select", ())
        return self._operation(choice, [Value("bool", (condition,)), then, otherwise], scope.lanes)

    def _lane_by_lane(self, node: Expression, scope: Scope) -> Value:
        value = Value(node.dtype, tuple(self.value(node, lane).parts[0] for lane in scope.each_lane()))
        if not self.dialect.has_vector_types:
            return value
        kind = self.dialect.type(node.dtype, scope.lanes)
        return Value(
            node.dtype, (self.out.loaded(kind, self.dialect.vector(value, scope.lanes)),), scope.lanes
        )

    def _operation(self, node: Operation, args: list[Value], lanes: int) -> Value:
        dialect = self.dialect
        if node.name == "Cast" and dialect.type(node.dtype) == dialect.type(args[0].dtype):
            return args[0]._replace(dtype=node.dtype)
        if node.name == "Cast" and args[0].lanes:
            return Value(
                node.dtype, (dialect.convert(self.name(args[0]).parts[0], node.dtype, lanes),), lanes
            )
        if node.name in _ARITHMETIC and any(arg.lanes for arg in args):
            texts = (arg.parts[0] if arg.is_uniform else dialect.vector(arg, lanes) for arg in args)
            return Value(node.dtype, (_ARITHMETIC[node.name].format(*texts),), lanes)
        if node.name in ("Min", "Max"):  # they spell their arguments twice
            args = [self.name(arg) for arg in args]
        count = 1 if all(arg.is_uniform for arg in args) else lanes
        by_lane = zip(*(dialect.lanes_of(arg, count) for arg in args), strict=True)
        return Value(node.dtype, tuple(self._scalar(node, texts) for texts in by_lane))

    def _scalar(self, node: Operation, texts: tuple[str, ...]) -> str:
        if node.name == "Cast":
            return self.dialect.convert(texts[0], node.dtype)
        if node.name == "reinterpret":
            return self.dialect.reinterpret(texts[0], node.dtype)
        text = _SCALAR[node.name].format(*texts)
        is_promoted = node.dtype in ("int16", "int8", "uint8")  # C computes these as int
        return self.dialect.convert(text, node.dtype) if is_promoted else text


def is_padded_load(node: Choice) -> bool:
    """A guarded load already gives the zero that such a choice would."""
    then = node.then.args[0] if isinstance(node.then, Operation) and node.then.name == "Cast" else node.then
    is_zero = isinstance(node.otherwise, Constant) and node.otherwise.value == 0
    return is_zero and isinstance(then, Load) and then.memory.scope != "local"
