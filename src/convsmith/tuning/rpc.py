"""Checking and timing on other machines, through TVM's RPC tracker and server.

A session offers one function, which passes a call on to an ordinary worker on that machine. So a
candidate's crash or hang is told apart from the loss of the machine.
"""

import contextlib
import functools
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ffi
from tvm import rpc
from tvm.rpc.server import PopenRPCServerState
from tvm.rpc.tracker import PopenTrackerServerState

from convsmith.compiler import cache
from convsmith.compiler.worker import LostWorkerError, Worker, end_with_parent
from convsmith.core.errors import Error, SetupError
from convsmith.runtime.artefact import Artefact

from .address import Address

CALL, RELEASE = "convsmith.call", "convsmith.release"
_sessions: list[Any] = []


class _Shipped(NamedTuple):
    """A `Built` on its way."""

    name: str
    artefact: Artefact
    code: bytes


def serve_tracker(address: Address, announce: Callable[[Address], None]) -> None:
    with _listening(address):
        state = PopenTrackerServerState(address.host, address.port, address.port + 1, silent=True)
    announce(address)
    state.thread.join()


def serve_worker(
    host: str, ports: range, tracker: Address, key: str, announce: Callable[[Address], None]
) -> None:
    _require_reachable(tracker)
    tvm_ffi.register_global_func(CALL, _answer)
    tvm_ffi.register_global_func(RELEASE, cache.source_digest)
    os.register_at_fork(after_in_child=end_with_parent)  # each session is a fork
    is_wildcard = host in ("0.0.0.0", "::")
    while True:  # TVM's server ends when a session breaks off
        with _listening(Address(host, ports.start)):
            state = PopenRPCServerState(
                host,
                ports.start,
                ports.stop,
                tracker_addr=tracker,
                key=key,
                custom_addr=None if is_wildcard else host,
                silent=True,
            )
        announce(Address(host, state.port))
        state.thread.join()
        state.sock.close()
        time.sleep(1)


def free_workers(tracker: Address, key: str) -> int:
    _require_reachable(tracker)
    try:
        return int(rpc.connect_tracker(*tracker).summary()["queue_info"].get(key, {}).get("free", 0))
    except (OSError, RuntimeError) as error:
        raise SetupError(f"{tracker} is no tracker: {error}") from error


def lease(tracker: Address, key: str) -> None:
    """This process holds the machine until it ends."""
    try:
        session = rpc.connect_tracker(*tracker).request(key, max_retry=1)
        release = session.get_function(RELEASE)()
    except (OSError, RuntimeError, AttributeError) as error:
        raise LostWorkerError(f"a worker with the key {key!r} is gone, or is not convsmith's") from error
    if release != cache.source_digest():
        raise SetupError(
            f"a worker with the key {key!r} runs another release of convsmith; expected this one"
        )
    _sessions[:] = [session]


def forward(function: str, args: tuple[Any, ...], timeout: float) -> Any:
    shipped = [
        _Shipped(each.folder.name, each.artefact, (each.folder / cache.CODE).read_bytes())
        if isinstance(each, cache.Built)
        else each
        for each in args
    ]
    try:
        answer = _sessions[0].get_function(CALL)(pickle.dumps((function, shipped, timeout)))
    except Exception as error:  # TVM raises errors of many types
        raise LostWorkerError("the connection to a worker broke") from error
    failure, value = pickle.loads(bytes(answer))
    if failure:
        raise failure
    return value


def _answer(message: bytes) -> bytes:
    function, args, timeout = pickle.loads(bytes(message))
    try:
        return pickle.dumps((None, _worker().call(function, *map(_unpacked, args), timeout=timeout)))
    except Error as error:
        return pickle.dumps((error, None))


def _unpacked(argument: Any) -> Any:
    if not isinstance(argument, _Shipped):
        return argument
    folder = Path.cwd() / argument.name  # the session's own, which TVM removes
    if folder.exists():
        return cache.Built(argument.artefact, folder)
    return cache.store(folder, argument.artefact, argument.code)


@functools.cache
def _worker() -> Worker:
    return Worker()


def _require_reachable(tracker: Address) -> None:
    try:
        socket.create_connection(tracker, 10).close()
    except OSError as error:
        raise SetupError(
            f"can't reach a tracker at {tracker}: {error.strerror or error}; "
            "start one with `convsmith tracker`"
        ) from error


@contextlib.contextmanager
def _listening(address: Address) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SetupError(f"can't listen on {address}: {error}") from error
