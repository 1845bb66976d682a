"""The `convsmith` command from its first import on: its clock, and Ctrl-C."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

INTERRUPTED = 130


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as long as Python is still looking for the module
        return sys.orig_argv[-len(sys.argv)] in ("convsmith", "-mconvsmith")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "convsmith"


def began() -> float:
    """When the command did, by `time.monotonic`."""
    return _imported if _imported is not None else time.monotonic()


def _leave(*_: object) -> None:
    os.write(2, b"convsmith: interrupted\n")
    os._exit(INTERRUPTED)


def _can_handle() -> bool:
    is_ours = signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _leave)
    return is_ours and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def raising_interrupts() -> Iterator[None]:
    """Ctrl-C leaves as a KeyboardInterrupt, even if a library made another error of it."""
    if not _can_handle():
        yield
        return
    pressed = []

    def interrupt(*_: object) -> None:
        pressed.append(True)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception as error:
        if pressed:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, before)


_imported = time.monotonic() if _is_command() else None
if _imported is not None and _can_handle():
    signal.signal(signal.SIGINT, _leave)  # until the command starts, there is nothing to clean up
