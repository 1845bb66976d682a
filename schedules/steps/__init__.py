"""A network's steps other than convolutions, for CPUs. Each has one schedule, worked out from the machine."""

from collections.abc import Callable
from typing import Any

from convsmith.core.hardware import Machine
from convsmith.core.operations import Map, Pool, Reduce, Resample

from . import elementwise, pool, reduction

SCHEDULES: dict[type, Callable[[Any, Machine], Any]] = {
    Map: elementwise.schedule,
    Resample: elementwise.schedule,
    Reduce: reduction.schedule,
    Pool: pool.schedule,
}
