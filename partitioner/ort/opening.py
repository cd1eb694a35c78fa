"""Chooses what serves a drop-in session: a bundle, a model, or engines alone."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partitioner.engines.onnx_runtime import CPU, CUDA, OrtError
from partitioner.engines.ort_session import has_operator
from partitioner.errors import DeviceError
from partitioner.ort.from_bundle import FromBundle
from partitioner.ort.from_model import FromModel
from partitioner.ort.reference import OpenReference
from partitioner.ort.settings import OrtSettings

if TYPE_CHECKING:
    from partitioner.ort.engines_only import EnginesOnly


def open_server(
    model: Path | bytes, options: Any, settings: OrtSettings, open_reference: OpenReference
) -> FromBundle | FromModel | EnginesOnly:
    if isinstance(model, Path) and model.is_dir():
        return FromBundle(model, options, settings)
    settings.is_compiled = has_operator(model, "EPContext")
    is_ours_alone = settings.forbids_cpu and not settings.objection
    if is_ours_alone and CPU in (settings.providers or ()):
        settings.providers, is_ours_alone = {CPU: {}}, False  # ONNX Runtime refuses the conflict
    if is_ours_alone and CUDA not in dict(settings.for_onnx_runtime or ()):
        return _started(_engines_only(model, options, settings))
    try:
        return FromModel(model, options, settings, open_reference)
    except Exception as error:
        if is_ours_alone:
            return _started(_engines_only(model, options, settings))
        server = None
        if OrtError(str(error)).is_unknown_operator and not settings.objection:
            with contextlib.suppress(DeviceError):  # without a GPU, ONNX Runtime's error stands
                server = _engines_only(model, options, settings)
        if server is None or not server.has_plugins:
            raise
    return _started(server)


def _engines_only(model: Path | bytes, options: Any, settings: OrtSettings) -> EnginesOnly:
    from partitioner.ort.engines_only import EnginesOnly  # it imports all of planning

    return EnginesOnly(model, options, settings)


def _started(server: EnginesOnly) -> EnginesOnly:
    server.start()
    return server
