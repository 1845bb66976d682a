"""The `convsmith` command. Results go to stdout, and everything else to stderr."""

import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from convsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from convsmith.runtime.threads import set_num_threads

from . import networks
from .arguments import parse
from .output import note

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            if args.threads:
                set_num_threads(args.threads)
            status = int((networks.run if args.network else args.run)(args))
        if skipped := args.lost + len(args.refused):
            note(f"{skipped} {'convolution was' if skipped == 1 else 'convolutions were'} skipped")
        return status
    except (Error, MemoryError) as error:
        if args.verbose:
            traceback.print_exc()
        note(f"error: {error or 'out of memory'}")
        return BAD_INPUT if isinstance(error, ArgumentError | ArgumentTypeError) else FAILED
    except KeyboardInterrupt:
        note("interrupted")
        return INTERRUPTED
    except BrokenPipeError:  # the reader has gone; keep Python from complaining again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
