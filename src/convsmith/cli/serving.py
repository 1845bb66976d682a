"""The commands that serve other machines' searches until they are stopped."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable

from convsmith.compiler.worker import import_tvm_quickly
from convsmith.core.errors import ArgumentError
from convsmith.tuning.address import Address

from . import output

WORKER_PORTS = range(9091, 9190)


def tracker(args: Namespace) -> int:
    """Keep the list of workers that `tune --tracker` draws on."""
    address = Address.parse(f"{args.host}:{args.port}")
    _prepare()
    from convsmith.tuning import rpc

    rpc.serve_tracker(address, _announcer("the tracker"))
    return 0


def worker(args: Namespace) -> int:
    """Check and time other machines' candidates here. A worker runs whatever code it is sent."""
    address = Address.parse(args.tracker)
    if not args.key or not args.key.isprintable() or " " in args.key:
        raise ArgumentError(f"key is {args.key!r}; expected one word")
    if args.port:
        Address.parse(f"{args.host}:{args.port}")
    if args.threads:  # for the processes that do the timing
        os.environ["OMP_NUM_THREADS"] = str(args.threads)
    _prepare()
    from convsmith.tuning import rpc

    ports = range(args.port, args.port + 1) if args.port else WORKER_PORTS
    rpc.serve_worker(
        args.host, ports, address, args.key, _announcer("this worker, which runs whatever code it is sent,")
    )
    return 0


def _prepare() -> None:
    import_tvm_quickly()
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # TVM's threads would keep the process alive


def _announcer(who: str) -> Callable[[Address], None]:
    def announce(address: Address) -> None:
        output.note(f"{who} listens on {address}")
        sys.stderr.flush()

    return announce
