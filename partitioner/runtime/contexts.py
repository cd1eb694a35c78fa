"""One engine's execution contexts in one lane."""

from __future__ import annotations

from partitioner.engines.runner import Context, Engine, EngineFailure


class Contexts:
    """A CUDA graph is valid only while its context keeps its shapes, so it needs one to itself.

    Ordinary runs use the general context. A capture borrows a new one, which its graph then keeps.
    If the shapes never vary, the graph takes the general one.
    """

    def __init__(self, engine: Engine, *, is_dynamic: bool) -> None:
        self._engine, self._is_dynamic = engine, is_dynamic
        self._general: Context | None = None
        self.current: Context | None = None
        self.capture_failure: EngineFailure | None = None  # since `lend`

    @property
    def is_lent(self) -> bool:
        return self.current is not self._general

    def open(self) -> Context:
        if self.current is None:
            self.current = self._general = self._engine.context()
        return self.current

    def lend(self) -> None:
        self.capture_failure = None
        if self._is_dynamic:
            self.current = self._engine.context(eager=True)

    def abandon_lent(self, failure: EngineFailure) -> None:
        """The stream must be idle."""
        assert self.current is not None
        self.current.close()
        self.current, self.capture_failure = self._general, failure

    def hand_over(self, *, captured: bool) -> Context | None:
        """Gives up the context that was the graph's, for the caller to keep or close."""
        context = self.current
        if captured and not self.is_lent:
            self._general = None
        self.current = self._general
        return None if context is self._general else context

    def close(self) -> None:
        """The stream must be idle."""
        for context in filter(None, (self.current, self._general)):
            context.close()
        self.current = self._general = None
