"""Identifies a drop-in session's model, and gathers what engines need without starting CUDA."""

from __future__ import annotations

import contextlib
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnxruntime as ort

from partitioner.bundle.store import BundleStore, bundle_key, code_digest
from partitioner.engines.onnx_runtime import CUDA
from partitioner.errors import FeedError, ModelError
from partitioner.model.identity import MODEL_CHANGED, ModelIdentity, identify
from partitioner.options import Options
from partitioner.ort.beside import bundle_beside
from partitioner.ort.builder import BuildSpec
from partitioner.ort.journal import Journal
from partitioner.ort.known_models import KnownModels
from partitioner.ort.model_files import hold_files
from partitioner.ort.reference import ReferenceSession
from partitioner.ort.session_options import config_entry
from partitioner.ort.settings import OrtSettings
from partitioner.ort.stub import Interface
from partitioner.ort.weights import replaces_weights
from partitioner.shapes.range_syntax import check_shape_lists
from partitioner.system.notes import Warner
from partitioner.system.paths import real_path
from partitioner.tensors.feeds import read_feed
from partitioner.tensors.signature import Port, Signature

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class Prepared(NamedTuple):
    spec: BuildSpec
    signature: Signature
    journal: Journal | None
    beside: Path | None  # the user's bundle
    key: str  # in the store
    key_without_gpu: str  # under which a machine with no GPU stores its bundle

    @property
    def has_bundle(self) -> bool:
        options, keys = self.spec.options, (self.key, self.key_without_gpu)
        stored = (BundleStore(key, options).version() for key in keys)
        return bool(self.beside) or (not options.no_cache and any(stored))


def open_and_identify(
    reference: ReferenceSession,
    model: Path | bytes,
    options: Any,
    settings: OrtSettings,
    *,
    has_gpu: bool,
) -> ModelIdentity:
    """Identify the model, and open ONNX Runtime on it unless a stub will do for now.

    Raise `ModelError` if engines could not take over from ONNX Runtime.
    """
    start, known = time.time_ns(), KnownModels(model, settings.options, options)
    may_release = has_gpu and _may_open_again(options, settings)
    if may_release and (identity := _recognise(reference, model, known)) is not None:
        _check_same_model(identity, options, start)
        return identity
    with ThreadPoolExecutor(1) as executor:
        identifying = executor.submit(identify, model)
        reference.open()
    _check_same_model(identity := identifying.result(), options, start)
    if not identity.is_seeded:
        with contextlib.suppress(UnicodeError):  # ONNX Runtime cannot give such metadata
            known.remember(identity, interface := Interface.of_session(reference.described))
            if may_release:
                reference.use_stub(interface)
    return identity


def prepare(
    reference: ReferenceSession,
    model: Path | bytes,
    identity: ModelIdentity,
    settings: OrtSettings,
    machine: object,
) -> Prepared:
    """Hold the model's files for as long as `reference` lives, and say what to build or open."""
    held = model if isinstance(model, bytes) else hold_files(model, identity, reference)
    reference.hold(held, identity)
    settings.keep_ranges_of(identity.inputs.values())
    signature = _signature(identity, reference.described, settings.options)
    settings.keep_samples(partial(_suits, signature))
    options = replace(settings.options, lean=False)
    ports = {port.name: port for port in signature.block_inputs}
    check_shape_lists(options, ports, settings.spelling)
    learns_ranges = settings.learns_ranges(identity.inputs[name] for name in ports)
    journal = None
    if identity.is_seeded and machine:
        journal = Journal(reference.session(), reference.open_another)
    key, key_without_gpu = (
        bundle_key(identity.digest, options, place, ports) for place in (machine, None)
    )
    lender = _safe_lender(model, identity, has_gpu=bool(machine)) if settings.options.lean else None
    if lender is not None:
        key = bundle_key(identity.digest, options, machine, ports, lender)
    spec = BuildSpec(
        held,
        identity.digest,
        identity.size,
        ports,
        options,
        learns_ranges,
        settings.spelling,
        lender,
    )
    beside = bundle_beside(model, identity.digest, settings)
    return Prepared(spec, signature, journal, beside, key, key_without_gpu)


def _recognise(
    reference: ReferenceSession, model: Path | bytes, known: KnownModels
) -> ModelIdentity | None:
    """Return the identity of a known model, if a stub now stands in for its session."""
    try:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(code_digest)  # which the store's keys will need
            identity = identify(model, quickly=True)
    except ModelError:
        return None
    found = known.find(identity)
    if found is None or identity.is_seeded or identity.has_denotations:
        return None
    if not reference.use_stub(found.interface):
        return None
    return replace(identity, digests=identity.digests._replace(sha256=found.sha256))


def _may_open_again(options: Any, settings: OrtSettings) -> bool:
    """Whether ONNX Runtime's session may be opened late, or twice. Some options write files."""
    if settings.forbids_cpu or settings.options.custom_op_libraries:
        return False
    if settings.cuda_graphs and CUDA in (settings.providers or ()):
        return False  # opening or freeing that provider would spoil a capture on another thread
    if not isinstance(options, ort.SessionOptions):
        return options is None
    writes_context = config_entry(options, "ep.context_enable") == "1"
    return not (options.enable_profiling or options.optimized_model_filepath or writes_context)


def _safe_lender(model: Path | bytes, identity: ModelIdentity, *, has_gpu: bool) -> Path | None:
    """Return the model's path if a stored bundle may refer to its weights, and else warn.

    If the file is deleted, ONNX Runtime can still take the calls that need those weights, as long
    as no seeded draws tie them to the bundle.
    """
    if not has_gpu:
        why = "a bundle that is built without a GPU is for other machines"
    elif isinstance(model, bytes) or identity.locations:
        why = "the model is not one file"
    elif identity.is_seeded:
        why = "the model has a seeded random operator"
    else:
        try:
            str(path := real_path(model)).encode()  # the plan must be able to hold it
            if not path.stat().st_mode & _WRITABLE:
                return path
            why = f"{path} may be overwritten; take its write permission away"
        except (OSError, UnicodeEncodeError) as error:
            why = f"the bundle cannot refer to the model's path ({error})"
    Warner().warn(f"the stored bundle will not be lean, since {why}")
    return None


def _check_same_model(identity: ModelIdentity, options: Any, opened_ns: int) -> None:
    """Raise `ModelError` unless ONNX Runtime runs the files that engines would be built from."""
    if opened_ns <= identity.changed_ns <= time.time_ns():
        raise ModelError(MODEL_CHANGED)
    if options is not None and options.has_providers():
        raise ModelError("the session options hold providers; name them with `providers` instead")
    if replaces_weights(options, identity.weights, has_external=bool(identity.locations)):
        raise ModelError("the session options replace initializers; save those in the model")


def _signature(identity: ModelIdentity, reference: Any, options: Options) -> Signature:
    """Return the inputs as ONNX Runtime has them, since its options may fix some dimensions."""

    def as_loaded(loaded: Any) -> Port:
        port = identity.inputs[loaded.name]
        return msgspec.structs.replace(port, shape=loaded.shape) if port.shape else port

    overridable = list(map(as_loaded, reference.get_overridable_initializers()))
    fed = _fed_initializers(options, overridable)
    frozen = [port.name for port in overridable if port.name not in fed]
    return Signature(list(map(as_loaded, reference.get_inputs())), [], frozen, overridable)


def _suits(signature: Signature, sample: Any) -> bool:
    try:
        read_feed(sample, signature)
    except FeedError:
        return False
    return True


def _fed_initializers(options: Options, overridable: list[Port]) -> set[str]:
    if not options.fed_initializers:
        return set()
    from partitioner.model.overridable import select_fed_initializers  # slow to import

    return select_fed_initializers(options.fed_initializers, overridable)[0]
