"""The process in which TensorRT and ONNX Runtime work during a build, and its messages."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import queue
import struct
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, Any

import msgspec

from partitioner.engines import flavour, targets
from partitioner.engines.builder import Builder
from partitioner.engines.choice import UnsupportedGpu, choose_and_load
from partitioner.engines.network.graph import Rounding, RunFailure, Unevaluable
from partitioner.engines.request import (
    Divergence,
    Inexact,
    NetworkCheck,
    PackedArray,
    Reply,
    Request,
)
from partitioner.errors import DeviceError, OptionError, PartitionerError
from partitioner.kernels.device import gpu_info
from partitioner.options import Options
from partitioner.system.memory import return_freed_memory
from partitioner.system.protos import parse_model

REFUSALS = {kind.__name__: kind for kind in (OptionError, DeviceError, UnsupportedGpu)}

_STACK_BYTES = 512 << 20  # only what is used takes memory; a node of a chain needs a few KiB

_loaded: dict[bytes, Any] = {}  # the model of the latest `Run`, which the next often needs too


class Setup(msgspec.Struct, frozen=True):
    """The first message to a worker: which TensorRT to load, and for which target."""

    flavour: str  # or "auto"
    plugins: tuple[str, ...] = ()
    target: str | None = None
    hardware_compatibility: str | None = None
    is_first: bool = False  # it starts ahead of its jobs, and will need ONNX Runtime for the check

    @classmethod
    def of(cls, options: Options, plugins: tuple[str, ...]) -> Setup:
        target = targets.parse(options.target)  # a misspelling needs no worker
        return cls(options.tensorrt, plugins, target, options.hardware_compatibility)

    def options(self) -> Options:
        return Options(
            tensorrt=self.flavour,
            plugin_libraries=self.plugins,
            target=self.target,
            hardware_compatibility=self.hardware_compatibility,
        )


class _Job(msgspec.Struct, frozen=True, tag=True):
    request: Request
    folder: bytes  # holds the weights; a path need not be UTF-8


class Build(_Job, frozen=True):
    target: bytes | None
    timings: bytes | None = None  # a timing cache to start from, if one is to be kept


class Check(_Job, frozen=True):
    """Compare the request's network with its fallback model."""

    inputs: list[PackedArray]
    generated: bool
    inexact_ops: dict[str, Inexact]
    custom_ops: tuple[str, ...]  # the fallback model of a plugin needs them


class Evaluate(_Job, frozen=True):
    """Compute the request's network."""

    inputs: list[PackedArray]
    rounding: Rounding


class Trace(_Job, frozen=True):
    """Find the first node at which the network's 16-bit arithmetic diverges."""

    inputs: list[PackedArray]


class Run(msgspec.Struct, frozen=True, tag=True):
    """Load a model on ONNX Runtime, and run it if there is a feed. Both are pickled."""

    model: bytes  # the arguments of `OrtModel`
    feed: bytes = b""


class Time(msgspec.Struct, frozen=True, tag=True):
    """Time a model on ONNX Runtime."""

    trial: bytes  # a pickled `TimedRun`


Job = Build | Check | Evaluate | Trace | Run | Time


class Answer(msgspec.Struct, frozen=True):
    toolchain: flavour.Toolchain | None = None
    gpu: str = ""  # verdicts depend on it: some plugins load only beside a GPU
    capability: int = 0  # the lowest on which the engines must run
    reply: Reply | None = None
    timings: bytes | None = None  # the timing cache after a `Build`
    finding: NetworkCheck | None = None
    divergence: Divergence | None = None
    outputs: list[PackedArray] | None = None
    pickled: bytes = b""  # what a `Run` or a `Time` has returned or raised
    problem: str = ""  # why there is no result
    refusal: str = ""  # if the worker cannot start: a name in REFUSALS
    out_of_time: bool = False
    errno: int = 0
    fault: str = ""  # the traceback of a bug of ours


def send(stream: IO[bytes], message: msgspec.Struct) -> None:
    data = msgspec.msgpack.encode(message)
    stream.write(struct.pack("<Q", len(data)))
    stream.write(data)
    stream.flush()


def receive(stream: IO[bytes], kind: Any) -> Any:
    """Read one message. Return None once the other side has gone."""
    if len(header := stream.read(8)) < 8:
        return None
    (size,) = struct.unpack("<Q", header)
    data = stream.read(size)
    return msgspec.msgpack.decode(data, type=kind) if len(data) == size else None


def serve() -> None:
    """Serve jobs on a thread with a large stack, since TensorRT recurses along chains of nodes."""
    usual = threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_serve, args=(usual,))).start()
    thread.join()
    os._exit(1)


def _serve(usual_stack: int) -> None:
    threading.stack_size(usual_stack)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the parser prints past its logger
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    setup = receive(sys.stdin.buffer, Setup)
    if setup is None:  # the command has ended before it needed this worker
        os._exit(0)
    threading.Thread(target=_listen, args=(jobs, answers), daemon=True).start()
    try:
        builder, greeting = _start(setup)
    except PartitionerError as error:
        send(answers, Answer(problem=str(error), refusal=type(error).__name__))
        os._exit(1)
    except Exception:
        send(answers, Answer(fault=traceback.format_exc()))
        os._exit(1)
    send(answers, greeting)
    if setup.is_first:
        with contextlib.suppress(Exception):  # the job that needs it will report that
            importlib.import_module("partitioner.engines.check")
    gc.freeze()
    gc.enable()
    while True:
        job = jobs.get()
        try:
            answer = _answer(builder, job)
        except OSError as error:
            answer = Answer(problem=error.strerror or str(error), errno=error.errno or 5)
        except MemoryError:
            answer = Answer(problem="the worker ran out of memory")
        except Exception:
            answer = Answer(fault=traceback.format_exc())
        send(answers, answer)


def _answer(builder: Builder, job: Job) -> Answer:
    if isinstance(job, Run):
        return _run(job)
    _loaded.clear()
    return_freed_memory()
    if isinstance(job, Time):
        return _time(job)
    folder = Path(os.fsdecode(job.folder))
    if isinstance(job, Build):
        target = None if job.target is None else Path(os.fsdecode(job.target))
        builder.timings = job.timings
        reply = builder.answer(job.request, folder, target)
        return Answer(reply=reply, timings=builder.timings)

    # A worker that only builds is spared the time and memory of ONNX Runtime.
    from partitioner.engines import check
    from partitioner.engines.divergence import first_divergence
    from partitioner.engines.fallback_model import FallbackModel

    inputs = [packed.array() for packed in job.inputs]
    if isinstance(job, Check):
        fallback_model = FallbackModel(job.request.model, folder, job.inexact_ops, job.custom_ops)
        finding = check.examine(builder, job.request, fallback_model, inputs, job.generated)
        return Answer(finding=finding)
    try:
        evaluator = check.evaluator_of(builder, job.request, folder)
        if isinstance(job, Trace):
            model = parse_model(job.request.model)
            return Answer(divergence=first_divergence(evaluator, model, inputs))
        outputs = evaluator.run(inputs, job.rounding)
    except (Unevaluable, RunFailure) as error:
        return Answer(problem=str(error))
    return Answer(outputs=[PackedArray.of(array) for array in outputs])


def _run(job: Run) -> Answer:
    from partitioner.engines.onnx_runtime import OrtModel, pickled

    try:
        if job.model not in _loaded:
            _loaded.clear()
            _loaded[job.model] = OrtModel(*pickle.loads(job.model))
        model = _loaded[job.model]
        result = (
            model.run(pickle.loads(job.feed))
            if job.feed
            else (model.types, model.without_numpy_type)
        )
    except PartitionerError as error:
        return Answer(pickled=pickled(error))
    return Answer(pickled=pickled(result))


def _time(job: Time) -> Answer:
    from partitioner.engines.onnx_runtime import pickled
    from partitioner.engines.profiling import time_model

    try:
        return Answer(pickled=pickled(time_model(pickle.loads(job.trial))))
    except PartitionerError as error:
        return Answer(pickled=pickled(error))


def _listen(jobs: queue.SimpleQueue[Job], answers: IO[bytes]) -> None:
    """Queue jobs, and exit when the pipe closes: no worker outlives its parent, even mid-build."""
    try:
        while (job := receive(sys.stdin.buffer, Job)) is not None:
            jobs.put(job)
    except Exception:
        send(answers, Answer(fault=traceback.format_exc()))
    os._exit(0)


def _start(setup: Setup) -> tuple[Builder, Answer]:
    try:
        gpu, absence = gpu_info(0), ""
    except DeviceError as error:
        gpu, absence = None, str(error)
    choice, trt = choose_and_load(setup.options(), gpu, absence)
    flavour.load_plugins(trt, setup.plugins)
    target_named = targets.parse(setup.target) != targets.AUTO and choice.flavour == "rtx"
    toolchain = flavour.Toolchain(
        choice.flavour, trt.__version__, choice.target, flavour.this_platform(), target_named
    )
    if gpu and choice.flavour == "classic" and setup.hardware_compatibility in (None, "none"):
        toolchain = msgspec.structs.replace(
            toolchain, gpu=gpu.name, multiprocessors=gpu.multiprocessors
        )
    capability = targets.AMPERE
    if choice.target not in (targets.PORTABLE, targets.AMPERE_PLUS):
        capability = targets.capability_of(choice.target)
    elif gpu and choice.flavour == "rtx" and not target_named:
        capability = gpu.capability
    return Builder(trt, toolchain), Answer(toolchain, gpu.name if gpu else "", capability)
