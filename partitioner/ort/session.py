"""`InferenceSession`, with ONNX Runtime's signature and members."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from partitioner.engines.onnx_runtime import CPU
from partitioner.engines.ort_session import OrtSession, open_session, taking_bfloat16
from partitioner.ort import compat
from partitioner.ort.binding import IOBinding
from partitioner.ort.from_model import FromModel
from partitioner.ort.launched import start_report
from partitioner.ort.lifetime import keep_after_fork
from partitioner.ort.opening import open_server
from partitioner.ort.settings import OrtSettings, read_settings
from partitioner.ort.values import OrtValue, wrap, wrap_array
from partitioner.runtime.counts import Status
from partitioner.system.notes import Warner
from partitioner.system.paths import real_path
from partitioner.tensors.value_types import is_numeric


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """Opens a model, its bytes or a bundle. A model moves onto engines once those are built.

    Beside ONNX Runtime's keywords, `build_options` takes those of `partitioner.build`. With
    `build=False` only stored engines are used; `build=True` builds even where there is no GPU.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.__build = kwargs.pop("build", None), kwargs.pop("build_options", None)
        self.__arguments = path_or_bytes, sess_options, kwargs
        self.__open(providers, provider_options)

    def __getattr__(self, name: str) -> Any:
        """Read missing attributes from ONNX Runtime's session, as inherited members expect."""
        if name.startswith("_InferenceSession__"):  # it is not open yet
            raise AttributeError(name)
        if isinstance(self.__server, FromModel):
            return self.__server.attribute(name)
        return getattr(self.__server.reference, name)

    def status(self) -> Status:
        """Return what is running, and how far the build has come."""
        return self.__server.status()

    def wait_for_build(self, timeout: float | None = None) -> bool:
        """Wait until the calls so far need no further build. Return whether engines take them."""
        return self.__server.wait(timeout)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> list[Any]:
        results = self.__server.run(output_names, input_feed, run_options)
        if self.__report is not None:
            self.__report.note_call()
        return results

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def call() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        compat.require_inputs(self, list(input_feed.keys()))
        future = _async_executor(os.getpid()).submit(call)
        future.add_done_callback(Future.result)  # logs what it raises

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> list[OrtValue]:
        types = {port.name: port.type for port in self.get_outputs()}
        wanted = (types.get(name, "") for name in output_names or types)
        are_values = all(isinstance(v, ort.OrtValue) for v in input_dict_ort_values.values())
        is_model = isinstance(self.__server, FromModel)
        if not are_values or (is_model and not all(map(is_numeric, wanted))):
            values = super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
            return list(map(wrap, values))
        results = self.run(output_names, input_dict_ort_values, run_options)
        if not all(isinstance(v, np.ndarray) and v.dtype.kind != "O" for v in results):
            raise RuntimeError("a bundle gives only tensors of numbers as OrtValues; call `run`")
        return list(map(wrap_array, results))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Any,
        feeds: Any,
        fetch_names: Any,
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        binding = self.io_binding()
        for name, value in zip(feed_names, feeds, strict=True):
            binding.bind_ortvalue_input(name, OrtValue(value))
        for index, name in enumerate(fetch_names):
            if index < len(fetches) and OrtValue(fetches[index]).has_value():
                binding.bind_ortvalue_output(name, OrtValue(fetches[index]))
            elif index < len(fetch_devices) and fetch_devices[index].device_type():
                binding.bind_output(name, "cuda", fetch_devices[index].device_id())
            else:
                binding.bind_output(name)
        self.run_with_iobinding(binding, run_options)
        for value in binding.get_outputs()[len(fetches) :]:
            fetches.push_back(compat.native_value(value))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        self.__server.run_bound(iobinding, run_options)
        if self.__report is not None:
            self.__report.note_call()

    def get_providers(self) -> list[str]:
        """Return the providers. The switch leaves them, since libraries choose a device once."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        reference = self.__server.reference
        options = reference.get_provider_options()
        loaded = {name: options[name] for name in reference.get_providers()}
        return self.__settings.reported(loaded, self.__server.gpu_providers)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        self.__open(providers, provider_options)

    def disable_fallback(self) -> None:
        if isinstance(self.__server, FromModel):  # a bundle's stub runs nothing
            self.__server.set_fallback(enabled=False)

    def enable_fallback(self) -> None:
        if isinstance(self.__server, FromModel):
            self.__server.set_fallback(enabled=True)

    @property
    def _described(self) -> Any:
        """The session that new bindings belong to. Unlike `_sess`, it may be only a stub."""
        return self.__server.reference

    def __open(self, providers: Any, provider_options: Any) -> None:
        source, options, keywords = self.__arguments
        if not isinstance(source, str | bytes | os.PathLike):
            OrtSession(source)
        model = source if isinstance(source, bytes) else _resolve_folder(Path(source))
        open_reference = functools.partial(_open_reference, **keywords)
        is_bundle = isinstance(model, Path) and model.is_dir()
        try:
            settings = read_settings(options, providers, provider_options, *self.__build)
        except ValueError:
            if is_bundle:
                raise
            # ONNX Runtime raises that too, or prints it and goes on without those providers.
            settings, requested = OrtSettings({CPU: {}}, build=False), (providers, provider_options)
            open_reference = functools.partial(_open_as_asked, open_reference, requested)
        if settings.ignored and not settings.objection:
            Warner().warn(f"these options have no effect on engines: {', '.join(settings.ignored)}")
        server = open_server(model, options, settings, open_reference)
        compat.set_model(self, model if isinstance(model, bytes) else os.fsdecode(source))
        self.__settings, self.__server = settings, server
        self.__report = start_report(self, model, server)


def _open_reference(options: Any, model: Path | bytes, *providers: Any, **keywords: Any) -> Any:
    keep_after_fork(
        session := open_session(model, options, *providers, is_borrowed=True, **keywords)
    )
    return taking_bfloat16(session)


def _resolve_folder(path: Path) -> Path:
    """Resolve a path's folder, so that a link such as `current` is followed only once."""
    return real_path(path.absolute().parent) / path.name


@functools.cache
def _async_executor(process: int) -> ThreadPoolExecutor:
    """Return this process's thread pool for `run_async`. Threads do not survive a fork."""
    return ThreadPoolExecutor(4, "partitioner")


def _open_as_asked(
    open_reference: Callable[..., Any],
    providers: tuple[Any, Any],
    options: Any,
    model: Path | bytes,
    _: Any,
) -> Any:
    """Open ONNX Runtime with the caller's providers, ignoring those that we would pass."""
    return open_reference(options, model, *providers)
