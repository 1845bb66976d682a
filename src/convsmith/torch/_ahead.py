"""A model's first builds, on all cores and with progress.

A layer's size is known only when its call comes, and running the model ahead would touch its state. So the
cores that a layer's own kernels leave idle build those of the next layers, for sizes that are guessed.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from convsmith.compiler import eviction, steps
from convsmith.compiler.request import Request
from convsmith.network.building import BUILDS_A_WORKER, Builders, progress

from ._calls import Call, geometry
from ._kernels import Settings, problem_of, request_for

IDLE_SECONDS = 2.0  # after which the workers go


class Sketch(NamedTuple):
    """Of a layer. It is stored as a plain tuple."""

    w_shape: tuple[int, ...]
    transposed: bool
    activation: str | None
    options: dict[str, Any]

    @staticmethod
    def of(layer: Any, activation: str | None) -> "Sketch":
        options = {
            n: getattr(layer, n) for n in ("stride", "padding", "dilation", "groups", "output_padding")
        }
        options |= {"padding": 0} if layer.padding_mode != "zeros" else {}
        ends = (layer.in_channels, layer.out_channels)[:: 1 if layer.transposed else -1]
        return Sketch(
            (ends[0], ends[1] // layer.groups, *layer.kernel_size), layer.transposed, activation, options
        )


class _Crew:
    def __init__(self) -> None:
        self.lock, self._open = threading.Lock(), contextlib.ExitStack()
        self._timer: threading.Timer | None = None

    def build(self, own: list[Request], guessed: Iterator[Request], place: int, layers: int) -> None:
        if self._timer:
            self._timer.cancel()
        else:
            self._builders = self._open.enter_context(Builders())
            self._bar = self._open.enter_context(progress("building kernels for layer {n}/{total}", layers))
            self._has_workers = layers - place >= 2 * BUILDS_A_WORKER and self._builders.count > 1
        try:
            if self._has_workers:  # a request that fails there fails again, with its error, at its call
                more = (each for each in guessed if each not in own and not steps.find(each))
                list(self._builders.each([*own, *itertools.islice(more, -len(own) % self._builders.count)]))
            else:
                list(map(steps.build, own))
            self._bar.update(place + 1 - self._bar.n)
        finally:
            timer = self._timer = threading.Timer(IDLE_SECONDS, lambda: self.dismiss(timer))
            timer.daemon = True
            timer.start()

    def dismiss(self, timer: threading.Timer | None = None) -> None:
        """Unless `timer` has been replaced."""
        with self.lock:
            if timer in (None, self._timer):
                self._timer = None
                self._open.close()


_crews: dict[int, _Crew] = {}  # by process, since a fork leaves the workers behind


def build_ahead(
    call: Call, activation: str | None, is_training: bool, sketches: Sequence[Any], place: int
) -> None:
    learns = is_training and torch.is_grad_enabled() and call.w.requires_grad
    ends = tuple(call.x.shape), tuple(call.shape)
    own = _requests(
        *ends,
        Sketch(tuple(call.w.shape), call.transposed, activation, {}),
        call.settings,
        learns,
        call.x.dtype,
    )
    crew = _crews.setdefault(os.getpid(), _Crew())
    if missing := [each for each in own[: None if call.x.requires_grad else 2] if not steps.find(each)]:
        with crew.lock, eviction.afterwards():
            guessed = _guesses(ends, sketches[place + 1 :], call.settings.channels_last, learns, call.x.dtype)
            crew.build(missing, guessed, place, len(sketches))
    if place + 1 >= len(sketches):
        crew.dismiss()


def _guesses(
    ends: Sequence[Any], later: Sequence[Any], channels_last: bool, learns: bool, dtype: torch.dtype
) -> Iterator[Request]:
    """Each layer takes the latest tensor that has its channels."""
    shapes, seen = list(ends), set[Request]()
    for sketch in itertools.starmap(Sketch, later):
        sketch = sketch._replace(activation=None) if torch.is_grad_enabled() else sketch
        for x in (shape for shape in reversed(shapes) if len(shape) == len(sketch.w_shape)):
            if found := geometry(x, sketch.w_shape, sketch.transposed, channels_last, 0, **sketch.options):
                shapes.append(found[0])
                requests = [
                    each
                    for each in _requests(x, found[0], sketch, found[1], learns, dtype)
                    if each not in seen
                ]
                seen.update(requests)
                yield from requests
                break


def _requests(
    x: Any, y: Any, sketch: Sketch, settings: Settings, learns: bool, dtype: torch.dtype
) -> list[Request]:
    """For the call itself, the weights' gradient and the input's."""
    there, back = ("backward_data", "forward") if sketch.transposed else ("forward", "backward_data")
    image, others = y if sketch.transposed else x, ["backward_weight", back] * learns
    own = problem_of(there, image, sketch.w_shape, settings, sketch.activation, dtype)
    return [request_for(each) for each in (own, *(own._with(direction=other) for other in others))]
