"""ONNX Runtime's session on the whole model, which is open only while calls need it.

It holds a private copy of the weights. So it is dropped at the switch, and is not opened at all
beside stored engines. A stub answers for it meanwhile.
"""

from __future__ import annotations

import contextlib
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from partitioner.engines.onnx_runtime import CPU, CUDA, OrtError, translate_ort_errors
from partitioner.errors import ModelError, PartitionerError
from partitioner.model.identity import MODEL_CHANGED, ModelIdentity, is_unchanged
from partitioner.ort import compat
from partitioner.ort.binding import IOBinding
from partitioner.ort.model_files import ModelFiles, private_copy
from partitioner.ort.stub import Interface, open_stub
from partitioner.system.locks import SafeLock
from partitioner.system.memory import return_freed_memory

OpenReference = Callable[[Any, Path | bytes, Any], Any]  # takes options, a model and providers

IDLE_SECONDS = 300
_MOMENT = 0.02  # seconds


class ModelLost(ModelError):
    """A call needs ONNX Runtime, and the model that the session opened can no longer be read."""


class ReferenceSession:
    """Opens and drops the session. `described` is the stub if there is one, or else the session."""

    def __init__(
        self, model: Path | bytes, options: Any, providers: Any, open_reference: OpenReference
    ) -> None:
        self._model, self._options, self.providers = model, options, providers
        self._working = providers  # less those that have failed to load, and said so
        self._open_reference, self._lock = open_reference, SafeLock()
        self._session: Any = None
        self.described: Any = None
        self.bindings: weakref.WeakSet[IOBinding] = weakref.WeakSet()  # that may hold the session
        self._engines_serve = False
        self._was_used = False  # since the last look at whether it is idle
        self._interface: Interface | None = None  # of the stub
        self._files: tuple[ModelFiles | bytes, ModelIdentity] | None = None
        self._is_kept = False  # for a use that we cannot follow
        self._is_overwritten = False  # the model's file, which need not be read again to tell
        self._fallback: bool | None = None  # None unless the caller has chosen

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def has_cuda(self) -> bool:
        return CUDA in self.described.get_providers()

    def open(self) -> None:
        """Open the session as the caller has asked, in place of any stub."""
        self._interface = None
        self.described = self._session = self._open(self._options, self._model)

    def use_stub(self, interface: Interface) -> bool:
        """Let a stub describe the model, and return whether one can do so faithfully."""
        try:
            with translate_ort_errors():
                stub = open_stub(interface, partial(self._open, self._options))
                if not interface.is_shown_by(stub):
                    return False
        except PartitionerError:
            return False
        self.described, self._interface = stub, interface
        return True

    def hold(self, files: ModelFiles | bytes, identity: ModelIdentity) -> None:
        """Note where to find the model later, and by what to know it."""
        self._files = files, identity

    def session(self) -> Any:
        """Return the session, which may take as long as ONNX Runtime needs to load the model."""
        self._was_used = True
        return self._session or self._lock.run(self._open_once)

    def kept_session(self) -> Any:
        """Return the session for a use that we cannot follow. It is never dropped afterwards."""
        self._is_kept = True
        return self.session()

    def attribute(self, name: str) -> Any:
        """Read one of the session's attributes."""
        value = getattr(self.described, name)
        return value if compat.is_metadata_field(name) else getattr(self.kept_session(), name)

    def set_fallback(self, *, enabled: bool) -> None:
        """Call `enable_fallback` or `disable_fallback`, now and on later sessions."""
        self._fallback = enabled
        for session in filter(None, (self.described, self._session)):
            self._apply_fallback(session)

    def change_providers(self, providers: Any) -> None:
        """Go on with other providers, in a process that has been forked."""
        self.providers = self._working = providers
        self._lock, self._session = SafeLock(), None
        if self._interface is None or not self.use_stub(self._interface):
            self._interface, self.described = None, self.session()

    def after_fork(self) -> None:
        """Replace the lock, since the thread that held it may be gone."""
        self._lock = SafeLock()

    def release(self) -> None:
        """Drop the session if it can be opened again, and give its memory back."""
        self._engines_serve = True
        if self._interface is None or self._is_kept or (session := self._session) is None:
            return
        time.sleep(_MOMENT)  # a call that has just missed the switch would open it again
        # A call may be the last to let go of it.
        weakref.finalize(session, _later, _MOMENT, return_freed_memory).atexit = False
        self._session = session = None
        with contextlib.suppress(RuntimeError):  # another thread has added one meanwhile
            for binding in list(self.bindings):
                binding._detach()
        return_freed_memory()

    def release_once_idle(self) -> None:
        """As `release`, but only when no call has needed the session for a while."""
        self._engines_serve = True
        self._watch_for_idleness()

    def stop_releasing(self) -> None:
        """Keep the session from now on, since no engines serve."""
        self._engines_serve = False

    def open_another(self) -> Any:
        """Open a new session on the model that was identified, wherever that is by now."""
        assert self._files is not None
        files, identity = self._files
        if isinstance(files, bytes):
            return self._open_with_first_options(files)
        assert isinstance(self._model, Path)
        if self._is_overwritten:
            raise ModelLost(MODEL_CHANGED)
        with contextlib.suppress(ModelLost):
            return self._open_if_unchanged(self._model, identity)
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="partitioner-"))
                copy = private_copy(files, Path(folder))
            except (ModelError, OSError) as error:
                problem = f"{self._model} has been moved or replaced, so a call needs a copy"
                raise ModelLost(f"{problem} in TMPDIR: {error}") from error
            assert isinstance(copy, Path)
            try:
                return self._open_if_unchanged(copy, identity)
            except ModelLost:
                self._is_overwritten = True
                raise

    def _open(self, options: Any, model: Path | bytes) -> Any:
        session = self._open_reference(options, model, self._working)
        if self._working is not None and self.described is None:
            loaded = session.get_providers()
            self._working = [entry for entry in self._working if entry[0] in loaded] or [(CPU, {})]
        return session

    def _open_once(self) -> Any:
        self._session = session = self._session or self.open_another()
        self._apply_fallback(session)
        self._watch_for_idleness()
        return session

    def _watch_for_idleness(self) -> None:
        """Drop the session if no call has needed it since the last look. Else look again later."""
        if self._session is None or self._is_kept or not self._engines_serve:
            return
        if self._was_used:
            self._was_used, method = False, weakref.WeakMethod(self._watch_for_idleness)
            _later(IDLE_SECONDS, lambda: (look := method()) and look())
        else:
            self.release()

    def _open_if_unchanged(self, model: Path, identity: ModelIdentity) -> Any:
        if not is_unchanged(model, identity):
            raise ModelLost(MODEL_CHANGED)
        try:
            return self._open_with_first_options(model)
        finally:
            if not is_unchanged(model, identity):
                raise ModelLost(MODEL_CHANGED)

    def _open_with_first_options(self, model: Path | bytes) -> Any:
        """Open with the options as they were at first, since a program may change them later."""
        if self._interface is None:
            return self._open(self._options, model)
        try:
            return self._open(compat.copy_of_options(self.described), model)
        except Exception as error:
            if not OrtError(str(error)).is_unknown_operator:  # the copy has no custom operators
                raise
            return self._open(self._options, model)

    def _apply_fallback(self, session: Any) -> None:
        if self._fallback is not None:
            (session.enable_fallback if self._fallback else session.disable_fallback)()


def _later(seconds: float, work: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, work)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # the interpreter is ending
        timer.start()
