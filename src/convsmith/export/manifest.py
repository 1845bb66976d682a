"""An export's table of contents. docs/formats.md describes it."""

import json
from dataclasses import dataclass
from pathlib import Path

from convsmith.core.errors import ArgumentError
from convsmith.runtime.artefact import Artefact
from convsmith.runtime.shim import file_digest

FORMAT, KIND, MANIFEST = 1, "convsmith-export", "manifest.json"


@dataclass(frozen=True)
class Exported:
    artefact: Artefact
    names: list[str]
    checked: bool  # False if the machine that built it could not run it
    code: str  # the file that holds it
    c_name: str  # what its C functions begin with


@dataclass(frozen=True)
class Manifest:
    files: dict[str, str]  # the SHA-256 of each of the export's other files
    kernels: list[Exported]  # a problem has one for each target, the best first

    def write(self, folder: Path) -> None:
        kernels = [
            {
                "names": k.names,
                "checked": k.checked,
                "code": k.code,
                "c_name": k.c_name,
                **k.artefact.to_json(),
            }
            for k in self.kernels
        ]
        stored = {"kind": KIND, "format": FORMAT, "files": self.files, "kernels": kernels}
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
                Exported(Artefact.from_json(k), list(k["names"]), k["checked"], str(k["code"]), k["c_name"])
                for k in stored["kernels"]
            ]
            return Manifest(dict(stored["files"]), kernels)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ArgumentError(f"{folder / MANIFEST} is damaged ({error}); export it again") from error

    def intact(self, folder: Path, name: str) -> Path:
        path = folder.absolute() / name
        if Path(name).name != name or not path.is_file() or file_digest(path) != self.files.get(name):
            raise ArgumentError(f"{path} is missing, or is not the library that its manifest describes")
        return path


def stored_manifest(folder: Path) -> dict | None:
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and stored.get("kind") == KIND else None
