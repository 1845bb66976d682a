"""An export's table of contents. docs/formats.md describes it."""

import json
from dataclasses import dataclass
from pathlib import Path

from convsmith.core.errors import ArgumentError
from convsmith.runtime.artefact import Artefact

FORMAT, KIND = 1, "convsmith-export"
MANIFEST, LIBRARY = "manifest.json", "libkernels.so"


@dataclass(frozen=True)
class Exported:
    artefact: Artefact
    names: list[str]
    checked: bool  # False if the machine that built it could not run it


@dataclass(frozen=True)
class Manifest:
    library_sha256: str
    kernels: list[Exported]

    def write(self, folder: Path) -> None:
        kernels = [{"names": k.names, "checked": k.checked, **k.artefact.to_json()} for k in self.kernels]
        stored = {"kind": KIND, "format": FORMAT, "library_sha256": self.library_sha256, "kernels": kernels}
        (folder / MANIFEST).write_text(json.dumps(stored, indent=2) + "\n")

    @staticmethod
    def read(folder: Path) -> "Manifest":
        stored = stored_manifest(folder)
        if stored is None:
            raise ArgumentError(
                f"{folder} is not a convsmith export: it holds no readable {MANIFEST} of ours"
            )
        if stored.get("format") != FORMAT:
            raise ArgumentError(
                f"{folder} is an export of format {stored.get('format')!r}; it needs a newer convsmith"
            )
        try:
            kernels = [
                Exported(Artefact.from_json(k), list(k["names"]), k["checked"]) for k in stored["kernels"]
            ]
            return Manifest(stored["library_sha256"], kernels)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ArgumentError(f"{folder / MANIFEST} is damaged ({error}); export it again") from error


def stored_manifest(folder: Path) -> dict | None:
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and stored.get("kind") == KIND else None
