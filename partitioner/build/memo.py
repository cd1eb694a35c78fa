"""Remembers a whole build, so that repeating it unchanged skips the planning too.

Only a build whose every input is a file or a plain option is remembered. Its key covers those
files' contents, this package's own source, and the versions of all that it plans with.
"""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.metadata
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import onnx

import partitioner
from partitioner import engines
from partitioner.build.progress import log, warn
from partitioner.build.service import Service
from partitioner.bundle.format import Plan
from partitioner.bundle.reader import ENGINES, PLAN, external_locations, sha256
from partitioner.bundle.writer import seal
from partitioner.engines import cpu
from partitioner.model.load import Source
from partitioner.planning.options import Options

_LARGEST_MODEL = 1 << 30
_FILES = ("samples", "device_profile", "custom_op_libraries", "plugin_libraries")
_NO_EFFECT = ("cache_dir", "no_cache", "jobs", "build_timeout")


class _Record(msgspec.Struct):
    engines: dict[str, str]  # the cache key of each engine file
    weights: list[str]
    warnings: list[str]


class Memo:
    def __init__(self, source: Source, options: Options, service: Service) -> None:
        self._source, self._options, self._service = source, options, service
        self._key = None if service.cache is None else self._current_key()

    def restore(self) -> Plan | None:
        """Fill the service's folder with the remembered bundle, if all of it is still cached."""
        cache, folder = self._service.cache, self._service.folder
        if cache is None or self._key is None:
            return None
        with tempfile.TemporaryFile(dir=folder) as payload:
            if (data := cache.get("plan", self._key, payload)) is None:
                return None
            record = msgspec.msgpack.decode(data, type=_Record)
            for name, key in record.engines.items():
                with (folder / ENGINES / Path(name).name).open("wb") as file:
                    if cache.get("engine", key, file) is None:
                        return None
            zipfile.ZipFile(payload).extractall(folder)
        log.info("Nothing has changed since an earlier build, so it all comes from the cache")
        for words in record.warnings:
            warn(words)
        plan = msgspec.json.decode((folder / PLAN).read_bytes(), type=Plan)
        plan.summary.cache_hits = plan.summary.engines
        seal(folder, plan, record.weights)
        return plan

    def store(self, weights: set[str], warnings: list[str]) -> None:
        """Remember the sealed bundle in the service's folder."""
        cache, folder = self._service.cache, self._service.folder
        if cache is None or self._key is None or self._key != self._current_key():
            return  # or an input changed during the build
        if external_locations(onnx.ModelProto.FromString(self._model().read_bytes())):
            return  # those files are not in the key
        keys = {
            name: key for name, key in self._service.engine_keys.items() if (folder / name).exists()
        }
        with tempfile.TemporaryFile(dir=folder) as payload:
            with zipfile.ZipFile(payload, "w") as archive:
                for path in folder.rglob("*"):
                    if path.is_file() and path.parent.name != ENGINES:
                        archive.write(path, path.relative_to(folder))
            payload.seek(0)
            cache.put(
                "plan",
                self._key,
                msgspec.msgpack.encode(_Record(keys, sorted(weights), warnings)),
                payload,
            )

    def _model(self) -> Path:
        return Path(self._source).expanduser()  # type: ignore[arg-type]

    def _current_key(self) -> str | None:
        options = self._options
        try:
            if self._model().stat().st_size > _LARGEST_MODEL:
                return None
            parts: dict[str, Any] = {"model": _contents(self._source)}
            for field in dataclasses.fields(options):
                value = getattr(options, field.name)
                is_file = field.name in _FILES or (
                    field.name == "shapes" and isinstance(value, str | os.PathLike)
                )
                if field.name not in _NO_EFFECT:
                    parts[field.name] = _contents(value) if is_file else value
            parts["code"] = _code()
            return hashlib.sha256(
                self._service.circumstances + msgspec.json.encode(parts)
            ).hexdigest()
        except (OSError, TypeError):  # it is not a file, or not plain data; the build will judge it
            return None


def _contents(files: Any) -> Any:
    if files is None or isinstance(files, tuple):
        return files and [_contents(file) for file in files]
    if not (path := Path(files).expanduser()).is_file():
        raise OSError  # reading a pipe would empty it
    return path.name, sha256(path)


def _code() -> list[str]:
    folders = [Path(package.__file__ or "").parent for package in (partitioner, engines)]
    versions = map(importlib.metadata.version, ("onnx", "onnx-ir", "numpy", "scipy"))
    return [
        cpu.VERSION,
        *versions,
        *(sha256(path) for folder in folders for path in sorted(folder.rglob("*.py"))),
    ]
