"""Runs inside ranks, for job.check_training: a few sums of what each backward pass began with.

They tell whether ranks have the same data, and where a value that is not finite first appeared.
"""

from __future__ import annotations

import math
import zlib

from . import check_values as values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_INPUTS = 8
_LOADED = 2 * _MOST_INPUTS
"""Where the numbers of a loader's tensors begin, after those of the inputs' sums."""
_LARGEST_LOADED, _LARGEST_TARGET = 4_000_000, 100_000
"""Elements. A loader's batch is on the host, where a sum of more would slow the step."""
_LARGEST_OF_INTEGERS = 1_000_000
"""Their sum may need a wider copy of them, and they hold no NaN."""
_BATCHES_AT_FIRST, _BATCHES_EVERY, _BATCHES_LATER = 64, 1024, 24
"""The passes whose batches are compared."""


class Pass:
    """Its tensors are scalars."""

    def __init__(self) -> None:
        self.number = self.step = 0
        self.location: dict[str, Any] | None = None
        self.inputs: list[Any] = []
        """Two sums of each tensor that the model was given."""
        self.loaded: list[Any] = []
        self.loss: list[Any] = []
        self.gradients: list[Any] = []

    def parts(self) -> tuple[list[Any], ...]:
        return self.inputs, self.loaded, self.loss, self.gradients


class Passes:
    def __init__(self) -> None:
        self.next, self.unread = Pass(), list[Pass]()
        self.count = 0
        self.members = ""
        """The ranks that divide the data among them, if a wrapper of the model has said."""
        self.has_seen_inputs = False
        self.was_finite = True
        self.loaded_before: list[float] = []
        self.harmless: dict[object, int] = {}
        """How often each input has not been finite in a pass that went well, as a mask may be."""

    def note_inputs(self, arguments: Any) -> None:
        if self.next.inputs:
            return
        for tensor in list(values.tensors_in(arguments))[:_MOST_INPUTS]:
            if not tensor.is_floating_point() and tensor.numel() > _LARGEST_OF_INTEGERS:
                tensor = tensor[..., :: tensor.numel() // _LARGEST_OF_INTEGERS + 1]
            some = tensor[..., ::7] if tensor.dim() else tensor
            self.next.inputs += [values.total(tensor), values.total(some)]
            self.has_seen_inputs = True

    def note_loaded(self, batch: Any) -> None:
        """It has the targets too. Large inputs are better summed where the model gets them."""
        tensors = [each for each in values.tensors_in(batch) if each.is_floating_point()]
        if self.has_seen_inputs:
            tensors = [each for each in tensors if each.numel() <= _LARGEST_TARGET]
        if sum(each.numel() for each in tensors) <= _LARGEST_LOADED:
            self.next.loaded = [values.total(each) for each in tensors[:_MOST_INPUTS]]

    def begin_backward(self, outputs: Any, step: int, location: dict[str, Any] | None) -> None:
        this, self.next, self.count = self.next, Pass(), self.count + 1
        this.number, this.step, this.location = self.count, step, location
        scalars = [each for each in values.tensors_in(outputs) if each.numel() == 1]
        this.loss = [values.total(each) for each in scalars[:1]]
        self.unread.append(this)

    def note_gradient(self, gradient: Any) -> None:
        """The rank's own, before it is averaged with the others'."""
        if self.unread and (tensor := values.readable(gradient)) is not None:
            self.unread[-1].gradients.append(values.total(tensor))

    def scalars(self) -> list[Any]:
        return [each for one in self.unread for part in one.parts() for each in part]

    def read(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """What is new, as the fields of Batches and of Troubles."""
        numbers = iter(values.numbers(self.scalars()))
        passes, self.unread = self.unread, []
        batches, troubles = [], []
        for one in passes:
            inputs, loaded, loss, gradients = ([next(numbers) for _ in p] for p in one.parts())
            # Some loaders fetch a batch ahead.
            given = [
                *enumerate(inputs),
                *enumerate(loaded, _LOADED),
                *enumerate(self.loaded_before, _LOADED),
            ]
            self.loaded_before = loaded
            where = self._first_trouble(given, loss, gradients)
            if where and self.was_finite:
                trouble = {"step": one.step, "number": one.number, "location": one.location}
                troubles.append(trouble | {"where": where, "saw_inputs": bool(inputs or loaded)})
            self.was_finite = not where
            if inputs and not where and _is_compared(one.number):
                digest = f"{zlib.crc32(repr(inputs).encode()):08x}"
                rounded = float(f"{loss[0]:.5g}") if loss else None
                batches.append({"number": one.number, "inputs": digest, "loss": rounded})
        return batches, troubles

    def _first_trouble(
        self, given: list[tuple[int, float]], loss: list[float], gradients: list[float]
    ) -> str:
        odd = {(place, repr(value)) for place, value in given if not math.isfinite(value)}
        if all(map(math.isfinite, (*loss, *gradients))):
            for each in odd:
                self.harmless[each] = self.harmless.get(each, 0) + 1
            return ""
        if any(self.harmless.get(each, 0) < 2 for each in odd):
            return "input"
        return "gradient" if all(map(math.isfinite, loss)) else "loss"


def _is_compared(number: int) -> bool:
    return number <= _BATCHES_AT_FIRST or number % _BATCHES_EVERY < _BATCHES_LATER
