"""Recognises a model that has been opened or built before, without ONNX Runtime or SHA-256."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import onnxruntime as ort

from partitioner.bundle.cache import Cache
from partitioner.bundle.format import Plan, all_blocks
from partitioner.bundle.reader import read_plan
from partitioner.engines.onnx_runtime import VERSION
from partitioner.errors import BundleError
from partitioner.model.identity import ModelIdentity
from partitioner.options import Options
from partitioner.ort.beside import bundles_beside
from partitioner.ort.stub import Interface


class KnownModel(msgspec.Struct, frozen=True):
    sha256: str
    interface: Interface


class KnownModels:
    """What the cache, and any bundle beside this model, say of a model with the same XXH128."""

    def __init__(self, model: Path | bytes, options: Options, session_options: Any) -> None:
        self._model = model
        self._cache = None if options.no_cache else Cache(options.cache_dir, lambda _: None)
        # ONNX Runtime's optimiser adds to what it knows of the outputs' shapes.
        level = getattr(session_options, "graph_optimization_level", None)
        self._level = int(ort.SessionOptions().graph_optimization_level if level is None else level)

    def find(self, identity: ModelIdentity) -> KnownModel | None:
        if self._cache is not None and (record := self._cache.get("model", self._key(identity))):
            return msgspec.msgpack.decode(record, type=KnownModel)
        for bundle in bundles_beside(self._model):
            try:
                plan = read_plan(bundle)
            except BundleError:
                continue  # whoever would use the bundle warns of it
            if plan.source and _describes(plan, identity):
                interface = Interface.of_signature(plan.signature, plan.metadata)
                return KnownModel(plan.source, interface)
        return None

    def remember(self, identity: ModelIdentity, interface: Interface) -> None:
        """Store what a session has shown, unless its options have changed the inputs."""
        as_declared = all(p.shape == identity.inputs[p.name].shape for p in interface.inputs)
        if self._cache is not None and as_declared:
            record = msgspec.msgpack.encode(KnownModel(identity.digest, interface))
            self._cache.put("model", self._key(identity), record)

    def _key(self, identity: ModelIdentity) -> str:
        form = KnownModel.__struct_fields__, Interface.__struct_fields__
        text = f"{identity.digests.xxh128} {VERSION} {self._level} {form}"
        return hashlib.sha256(text.encode()).hexdigest()


def _describes(plan: Plan, identity: ModelIdentity) -> bool:
    """Whether the plan is of this model, and tells just what ONNX Runtime would.

    If the outputs leave anything to inference, ONNX Runtime's may end otherwise than ours.
    """
    is_declared = all(port.ranked and None not in port.shape for port in identity.outputs)
    return (
        plan.source_xxh128 == identity.digests.xxh128
        and is_declared
        and plan.signature.outputs == identity.outputs
        and not any(block.plugins for block in all_blocks(plan.blocks))
    )
