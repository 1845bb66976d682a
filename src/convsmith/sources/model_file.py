"""An ONNX model that is to become a network. It is read only when the cache doesn't have that."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.storage import as_path
from convsmith.network.planning import Reading

from .reading import require_onnx

MOST_BYTES = 2**31 - 1  # of one protobuf message


@dataclass(frozen=True)
class ModelFile:
    content: Path | bytes
    digest: str
    shapes: Mapping[str, tuple[int, ...]]
    batch: int = 1  # for a symbolic first axis
    any_size: bool = False

    @staticmethod
    def of(
        model: Any, shapes: Mapping[str, tuple[int, ...]], batch: int = 1, any_size: bool = False
    ) -> "ModelFile":
        content = (
            model.SerializeToString() if hasattr(model, "SerializeToString") else as_path("model", model)
        )
        data = _bytes_of(content)
        return ModelFile(
            content if isinstance(content, bytes) else content.absolute(),
            _digest(data),
            shapes,
            batch,
            any_size,
        )

    @property
    def name(self) -> str:
        return self.content.name if isinstance(self.content, Path) else "the model"

    @property
    def folder(self) -> Path:
        """Of its external data."""
        return self.content.parent if isinstance(self.content, Path) else Path.cwd()

    @property
    def identity(self) -> list[Any]:
        return [self.digest, sorted(self.shapes.items()), self.batch, self.any_size]

    def read(self, scale: int) -> Reading:
        require_onnx(self.name)
        from .onnx.graph import translate
        from .onnx.model import Model

        model = Model(self._data(), self.name, self.folder, self.shapes, self.batch, scale, self.any_size)
        return Reading(
            self.name,
            *translate(model),
            [each.name for each in model.batched],
            model.external_files(),
            model.unknowns if self.any_size else None,
            model.has_halves,
        )

    def expected(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs by ONNX Runtime, with its optimizer off."""
        require_onnx(self.name)
        from convsmith.network.checking import run_in_onnx_runtime

        return run_in_onnx_runtime(self._data(), inputs, self.folder)

    def _data(self) -> bytes:
        data = _bytes_of(self.content)
        if _digest(data) != self.digest:
            raise ArgumentError(f"{self.content!s} has changed since its network was built; compile it again")
        return data


def _bytes_of(content: Path | bytes) -> bytes:
    try:
        if isinstance(content, Path) and content.stat().st_size > MOST_BYTES:
            raise UnsupportedError(f"{content} has 2 GiB or more; expected its weights as external data")
        return content if isinstance(content, bytes) else content.read_bytes()
    except OSError as error:
        raise ArgumentError(f"can't read {content!s}: {error.strerror}; expected an ONNX model") from error


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
