"""Checks the numbers of one engine: on its parsed network, and on a GPU where there is one."""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from partitioner import compare as comparing
from partitioner import engines
from partitioner.build.generated import generated_inputs
from partitioner.build.service import NotEvaluated, Service
from partitioner.bundle.format import Checked
from partitioner.bundle.reader import sha256
from partitioner.compare import FLOAT16, FLOAT32, Difference, Tolerance, allowing_for
from partitioner.engines import cpu
from partitioner.engines.form import Form, engine_form
from partitioner.engines.network.graph import Array, Rounding
from partitioner.engines.request import Departure, Packed, Request, input_name
from partitioner.engines.runner import EngineFailure, Loader, ShapeRefused
from partitioner.engines.single import SingleEngine
from partitioner.errors import DeviceError
from partitioner.kernels.device import DeadContext, open_device
from partitioner.model.protos import graphs_in, nodes_in, tensors_in

Inputs = Sequence[Array]

_PRODUCTS = frozenset("Attention Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN STFT".split())
_NOISE_SEEDS = (1, 2, 3)
_TRIVIAL = '<ir_version: 8, opset_import: ["": 13]> g(float[1] x) => (float[1] y) { y = Relu(x) }'


class Verdict(msgspec.Struct, frozen=True):
    checked: Checked = "none"
    note: str = ""  # on which inputs, or why on none
    departures: list[Departure] = []  # nodes that the network computes wrongly
    wrong: str = ""  # how the engine differs on the GPU, where the network does not
    broken: str = ""  # why the engine does not run on the GPU
    fatal: bool = False  # it crashed the GPU, which this process cannot use again


SKIPPED = Verdict(note="--no-check was given")


class EngineChecker:
    """May be called from many threads."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._verdicts: dict[str, Verdict] = {}
        self._gpu_lock = threading.Lock()
        self._gpu_trouble: str | None = None  # None until the GPU has been tried

    def check(self, form: Form, engine: Path, samples: Sequence[Inputs]) -> Verdict:
        """Every sample is compared. Generated inputs are, only if no sample shows anything."""
        verdict = self._remembered(form.request, engine, samples)
        return msgspec.structs.replace(verdict, note=form.restore(verdict.note))

    def _remembered(self, request: Request, engine: Path, samples: Sequence[Inputs]) -> Verdict:
        service, key = self._service, self._key(request, samples)
        if key in self._verdicts:
            return self._verdicts[key]
        if service.cache is not None and (record := service.cache.get("check", key)) is not None:
            return msgspec.msgpack.decode(record, type=Verdict)
        verdict, lasting = self._check(request, engine, samples)
        service.had_trouble |= not lasting
        if service.cache is not None and lasting:
            service.cache.put("check", key, msgspec.msgpack.encode(verdict))
        self._verdicts[key] = verdict
        return verdict

    @cached_property
    def _loader(self) -> Loader | None:
        try:
            return Loader(self._service.toolchain, open_device(0), self._service.plugins)
        except DeviceError:
            return None

    def _run(self, request: Request, engine: Path, inputs: Inputs, *, eager: bool) -> list[Array]:
        assert self._loader is not None
        types = [np.dtype(output.dtype) for output in request.outputs]
        self._loader.errors.take_background()  # those of another engine
        with SingleEngine(self._loader, engine.read_bytes(), types, eager=eager) as single:
            return single.run(inputs)

    def _trouble_with_any_engine(self) -> str:
        """If a trivial engine fails, the failure of another says nothing about its nodes."""
        if self._gpu_trouble is None:
            trivial = onnx.parser.parse_model(_TRIVIAL)
            request = engine_form(trivial, {"x": ([1], [1], [1])}, {}).request
            engine = self._service.folder / self._service.build(request).engine
            self._gpu_trouble = ""
            try:
                self._run(request, engine, [np.ones(1, np.float32)], eager=False)
            except DeviceError as error:
                self._gpu_trouble = str(error)
        return self._gpu_trouble

    def _check(
        self, request: Request, engine: Path, samples: Sequence[Inputs]
    ) -> tuple[Verdict, bool]:
        """The verdict, and whether the same inputs would always give it."""
        best = Verdict(note="its inputs at the opt shapes are too large to generate")
        lasting, settled = True, False
        for number, inputs in enumerate(itertools.chain(samples, generated_inputs(request))):
            generated = number >= len(samples)
            if generated and settled:
                break
            source = "on generated inputs" if generated else "on the samples"
            finding = self._service.check(request, inputs, generated=generated)
            if finding.departures:
                return Verdict(note=source, departures=finding.departures), True
            verdict = (
                Verdict("none", finding.unchecked)
                if finding.unchecked
                else Verdict("network", source)
            )
            lasting &= not finding.transient
            settled |= not finding.inputs_at_fault
            twin_runs = not (finding.transient or (finding.unchecked and finding.inputs_at_fault))
            if self._loader is not None and twin_runs:
                verdict, repeatable = self._on_gpu(request, engine, inputs, verdict, source)
                lasting &= repeatable
            if verdict.wrong or verdict.broken:
                return verdict, lasting
            best = max(verdict, best, key=lambda own: ("none", "network", "gpu").index(own.checked))
        return best, lasting

    def _on_gpu(
        self, request: Request, engine: Path, inputs: Inputs, so_far: Verdict, source: str
    ) -> tuple[Verdict, bool]:
        """For varying shapes TensorRT-RTX has general and specialised kernels, so both run."""
        assert self._loader is not None
        varies = self._loader.rtx and any(low != high for low, _, high in request.shapes.values())
        with self._gpu_lock:
            try:
                if not (trouble := self._trouble_with_any_engine()):
                    modes = (False, True) if varies else (False,)
                    runs = [self._run(request, engine, inputs, eager=eager) for eager in modes]
            except (EngineFailure, DeadContext) as error:
                if fatal := isinstance(error, DeadContext):
                    self._gpu_trouble = f"another engine crashed it: {error}"
                return Verdict(note=source, broken=str(error), fatal=fatal), False
            except (DeviceError, ShapeRefused) as error:
                trouble = str(error)
        if trouble:
            note = f"{so_far.note}; the GPU did not run it: {trouble}"
            return Verdict(so_far.checked, note), False
        found = [own for run in runs for own in against_twin(self._service, request, inputs, run)]
        for output, difference in zip(request.outputs * len(runs), found, strict=True):
            if not difference.passed:
                return Verdict(note=source, wrong=f"on the GPU, '{output.name}' {difference}"), True
        unstable = any(own.remark and not own.compared for own in found)
        told = any(own.compared for own in found) and not unstable
        return Verdict("gpu", source) if told else so_far, True

    def _key(self, request: Request, samples: Sequence[Inputs]) -> str:
        digest = hashlib.sha256(self._service.key(request).encode() + _code())
        packed = [[Packed.of(array) for array in inputs] for inputs in samples]
        digest.update(
            msgspec.msgpack.encode([packed, self._loader is not None, self._service.custom_ops])
        )
        return digest.hexdigest()


def against_twin(
    service: Service, request: Request, inputs: Inputs, actual: Sequence[Array]
) -> list[Difference]:
    """An engine's outputs against its twin's, allowing for what rounding does to its network."""
    twin = onnx.ModelProto.FromString(request.model)
    settings = cpu.Settings(service.custom_ops, optimise=False)
    session = cpu.OrtModel(request.model, settings, service.models)
    expected = session.run({input_name(index): array for index, array in enumerate(inputs)})

    @cache
    def evaluated(rounding: Rounding) -> list[Array]:
        return service.evaluate(request, inputs, rounding)

    def noise(index: int) -> Iterator[tuple[Any, Any, str]]:
        try:
            exact = evaluated(Rounding(half=False))[index]
            for seed in (0, *_NOISE_SEEDS):
                rounded = evaluated(Rounding(tf32=request.tf32, seed=seed))[index]
                yield rounded, exact, "rounding alone moves it"
            yield exact, expected[index], "the order of its sums alone moves it"
        except NotEvaluated:
            return

    allowed = tolerance_of(twin, tf32=request.tf32)
    return [
        allowing_for(noise(index), own, expected[index], allowed)
        for index, own in enumerate(actual)
    ]


def tolerance_of(model: onnx.ModelProto, *, tf32: bool) -> Tolerance:
    """By the narrowest type that the model really computes in, whatever flags it was built with."""
    nodes = list(nodes_in(model))
    casts = (found for node in nodes if node.op_type == "Cast" for found in node.attribute)
    types = {
        *(tensor.data_type for tensor in tensors_in(model)),
        *(port.type.tensor_type.elem_type for graph in graphs_in(model) for port in graph.input),
        *(found.i for found in casts if found.name == "to"),
    }
    narrow = onnx.TensorProto.FLOAT16 in types or (
        tf32 and any(node.op_type in _PRODUCTS for node in nodes)
    )
    return FLOAT16 if narrow else FLOAT32


@cache
def _code() -> bytes:
    """Another version of the check, or of ONNX Runtime, may find something else."""
    files = [
        *sorted(Path(engines.__file__).parent.rglob("*.py")),
        Path(comparing.__file__),
        *sorted(Path(__file__).parent.glob("*.py")),
    ]
    return "".join([cpu.VERSION, *map(sha256, files)]).encode()
