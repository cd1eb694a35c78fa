"""One engine's execution contexts in one run context, shared by all of its schedules."""

from __future__ import annotations

from collections.abc import Sequence

from partitioner.engines.context import Context, Shape
from partitioner.engines.runner import Engine, Mode
from partitioner.errors import DeviceError
from partitioner.kernels.memory import Memory


class Contexts:
    """An engine's general contexts, one per profile so that none switches, and one for a capture.

    A CUDA graph is valid only while its context keeps its shapes, so each graph gets a new one.
    """

    def __init__(self, engine: Engine, memory: Memory, profiles: int, mode: Mode) -> None:
        self._engine, self._memory, self._profiles, self._mode = engine, memory, profiles, mode
        self._general: list[Context] = []
        self._unspecialised: dict[int, Context] = {}  # by profile, for shapes past the limit
        self._is_requested = False
        self.for_capture: Context | None = None
        self.capture_failure: DeviceError | None = None  # since `request_for_capture`

    def open(self) -> None:
        while len(self._general) < self._profiles:
            self._general.append(self._create(len(self._general), self._mode))

    def for_shapes(self, profile: int, shapes: Sequence[Shape]) -> Context:
        if self._is_requested and self.for_capture is None:
            try:
                self.for_capture = self._create(profile, Mode.EAGER)
            except DeviceError as error:
                self._is_requested, self.capture_failure = False, error
        if self.for_capture is not None or self._engine.may_specialise(shapes):
            return self.for_capture or self._general[profile]
        if profile not in self._unspecialised:
            self._unspecialised[profile] = self._create(profile, Mode.GENERAL)
        return self._unspecialised[profile]

    def request_for_capture(self) -> None:
        """Make `for_shapes` create a new context for the next run, for a graph to keep."""
        self._is_requested, self.capture_failure = True, None

    def discard_for_capture(self, failure: DeviceError) -> None:
        """Close the capture's context, and note the failure. The stream must be idle."""
        if context := self.take_for_capture():
            context.close()
        self.capture_failure = failure

    def take_for_capture(self) -> Context | None:
        """Return the context that was made for a capture, for the caller to keep or close."""
        context, self.for_capture, self._is_requested = self.for_capture, None, False
        return context

    def close(self) -> None:
        """Close every context. The stream must be idle."""
        for context in filter(
            None, (self.for_capture, *self._general, *self._unspecialised.values())
        ):
            context.close()
        self.for_capture, self._general, self._unspecialised = None, [], {}

    def _create(self, profile: int, mode: Mode) -> Context:
        context = self._engine.context(mode)
        try:
            context.choose_profile(profile, self._memory.stream)
        except DeviceError:
            context.close()
            raise
        return context
