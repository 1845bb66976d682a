"""Where convsmith keeps files, and how it writes them so that a kill loses nothing."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from .errors import ArgumentTypeError, StorageError


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name} is {value!r}; expected a path")
    return Path(value)


def user_folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(usual)) / "convsmith"


def cache_folder() -> Path:
    chosen = os.environ.get("CONVSMITH_CACHE") or user_folder("XDG_CACHE_HOME", "~/.cache")
    return _usable_cache(Path(chosen).absolute())


@functools.cache
def _usable_cache(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        warnings.warn(
            f"can't use {folder} as the kernel cache ({error.strerror}); nothing is kept", stacklevel=2
        )
        folder = Path(tempfile.mkdtemp(prefix="convsmith-"))
        atexit.register(_remove_unless_forked, folder, os.getpid())
    return folder


def _remove_unless_forked(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write as an error of ours."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"can't write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """An empty folder on `path`'s file system, to be filled and then renamed. What is left is removed."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with writing(path):
        draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
