"""Parses and builds with TensorRT. This runs in the worker, since TensorRT can abort."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from partitioner.engines import flavour, targets
from partitioner.engines.driver_faults import AT_FAULT, mentions_cuda
from partitioner.engines.request import ExpectedOutput, Reply, Request
from partitioner.errors import DeviceError
from partitioner.system.digests import Digests, digests_of
from partitioner.tensors.ranges import Range

TYPE_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_COMPATIBILITIES = {"ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}
_SYNCHRONISING_LAYERS = ("CONDITION", "TRIP_LIMIT", "NMS", "NON_ZERO")
_OUT_OF_MEMORY = re.compile(r"(?i)bad_alloc|insufficient")


class _Profile(NamedTuple):
    """The ranges that TensorRT is given for one optimisation profile."""

    shapes: dict[str, Range]  # of the inputs with a dynamic axis
    values: dict[str, Range]  # of the shape tensors


class Refused(Exception):
    """TensorRT does not take the model. With `quoted`, the message is TensorRT's, not ours."""

    def __init__(self, message: str, node: int = -1, *, quoted: bool = False) -> None:
        super().__init__(message)
        self.node, self.quoted = node, quoted


class _TensorRTException(Refused):
    """TensorRT threw an exception, which may not happen again."""


class Builder:
    """Builds strongly typed networks, on one code path for TensorRT-RTX and classic TensorRT."""

    def __init__(self, trt: Any, toolchain: flavour.Toolchain) -> None:
        self.trt, self._toolchain = trt, toolchain
        self._logger = flavour.logger(trt)
        try:
            self._builder = trt.Builder(self._logger)
        except (TypeError, RuntimeError) as error:  # the first is how the bindings pass on a null
            raise DeviceError(
                f"{toolchain} cannot start: {str(self._logged_refusal()).rstrip('.')}; {AT_FAULT}"
            ) from error
        self.timings: bytes | None = None  # a timing cache, which a build reads and replaces

    def answer(self, request: Request, folder: Path, target: Path | None) -> Reply:
        """Parse a request with weights in `folder`. If asked, build it and write it to `target`."""
        started = time.perf_counter()
        try:
            network, _parser = self.parse(request, folder)
            inputs = [network.get_input(index) for index in range(network.num_inputs)]
            outputs = [network.get_output(index) for index in range(network.num_outputs)]
            if request.describe:
                return Reply(outputs=list(map(_describe, outputs)))
            _check_ports(request, inputs, outputs)
            shape_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
            requested = _ranges_by_profile(request, inputs)
            profiles = [ranges for i, ranges in enumerate(requested) if ranges not in requested[:i]]
            engine, capturable = None, False
            if request.build:
                engine, capturable = self._build(request, network, profiles)
        except Refused as refusal:
            message = str(refusal)
            machine_fault = _OUT_OF_MEMORY.search(message) is not None or mentions_cuda(message)
            transient = machine_fault or isinstance(refusal, _TensorRTException)
            return Reply(message, refusal.node, transient=transient, quoted=refusal.quoted)
        sha256, xxh128 = (
            _write_engine(engine, target) if engine is not None and target else ("", "")
        )
        return Reply(
            shape_inputs=shape_inputs,
            capturable=capturable,
            seconds=time.perf_counter() - started,
            profiles=list(map(profiles.index, requested)),
            sha256=sha256,
            xxh128=xxh128,
        )

    def parse(self, request: Request, folder: Path) -> tuple[Any, Any]:
        """Return the parsed network, and the parser that owns its weights."""
        trt = self.trt
        self._logger.take()
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self._builder.create_network(strongly_typed)
        network.name = "block"  # unnamed networks are numbered, which changes the engine's bytes
        parser = trt.OnnxParser(network, self._logger)
        if not _call_tensorrt(parser.parse, request.model, os.fsencode(folder / "model.onnx")):
            raise self._parser_error(parser)
        return network, parser

    def _parser_error(self, parser: Any) -> Refused:
        if not parser.num_errors:
            return self._logged_refusal()
        error = parser.get_error(0)
        refusal = described = Refused(_clean_message(error.desc()), error.node(), quoted=True)
        if re.fullmatch(r"node_\d+", str(refusal)):  # the cause was only logged
            refusal = self._logged_refusal(error.node())
        message = str(refusal)
        if message in ("", "false") or (refusal is not described and mentions_cuda(message)):
            return Refused(f"TensorRT's parser refuses {error.node_operator()}", error.node())
        return refusal

    def configured(self, request: Request) -> Any:
        """Return an IBuilderConfig with the request's settings, for the toolchain's target."""
        trt, config = self.trt, self._builder.create_builder_config()
        if not request.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if request.strict_nans:
            config.set_flag(trt.BuilderFlag.STRICT_NANS)
        if request.sparsity:
            config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
        if request.weight_streaming:
            config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
        if request.detailed:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if request.workspace is not None:
            size = int(request.workspace * 2**20)
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size)
        if request.optimization_level is not None:
            config.builder_optimization_level = request.optimization_level
        if level := _COMPATIBILITIES.get(request.hardware_compatibility):
            config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level)
        if self._toolchain.flavour == "classic":
            # Scratch memory then follows a call's shapes, as it does by default in TensorRT-RTX.
            config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
        elif self._toolchain.target != targets.PORTABLE:
            capability = trt.ComputeCapability(targets.capability_of(self._toolchain.target))
            config.num_compute_capabilities = 1
            config.set_compute_capability(capability, 0)
        return config

    def _build(self, request: Request, network: Any, profiles: list[_Profile]) -> tuple[Any, bool]:
        """Return the serialised engine, and whether it can be captured in a CUDA graph."""
        trt, config = self.trt, self.configured(request)
        rtx = self._toolchain.flavour == "rtx"
        for shapes, values in filter(any, profiles):
            profile = self._builder.create_optimization_profile()
            for name, bounds in shapes.items():
                profile.set_shape(name, *bounds)
            for name, bounds in values.items():
                profile.set_shape_input(name, *bounds)
            config.add_optimization_profile(profile)
        capturable = not request.weight_streaming  # which allocates while it runs
        if not rtx:  # TensorRT-RTX answers this itself, for each context
            capturable = capturable and not _needs_host_sync(network)
        elif capturable:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        timings = self._attach_timings(config)
        serialize = partial(_call_tensorrt, self._builder.build_serialized_network)
        engine = serialize(network, config)
        refusal = self._logged_refusal()
        if engine is None and rtx and capturable and "alloc" in str(refusal).lower():
            config.clear_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            engine, capturable = serialize(network, config), False
            refusal = self._logged_refusal()
        if engine is None:
            raise refusal
        if timings is not None and (serialised := timings.serialize()) is not None:
            self.timings = bytes(serialised)
        return engine, capturable

    def _attach_timings(self, config: Any) -> Any:
        """Attach the timing cache, or a new one if it is rejected. It must outlive the build."""
        if self.timings is None:
            return None
        for data in (self.timings, b""):
            timings = config.create_timing_cache(data)
            if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
                return timings
            self._logger.take()
        return None

    def _logged_refusal(self, node: int = -1) -> Refused:
        """Return the first error that TensorRT has logged. Later ones are only its consequences."""
        if errors := self._logger.take():
            return Refused(_clean_message(errors[0]), node, quoted=True)
        return Refused("TensorRT failed and gave no reason", node)


def _needs_host_sync(network: Any) -> bool:
    """Whether a run must read a value back from the GPU, which no CUDA graph can record.

    That is so for a condition, a trip count, and a size that is computed from data.
    """
    for layer in map(network.get_layer, range(network.num_layers)):
        if (kind := layer.type.name) in _SYNCHRONISING_LAYERS:
            return True
        outputs = map(layer.get_output, range(layer.num_outputs))
        if kind != "SHAPE" and any(tensor.is_shape_tensor for tensor in outputs):
            inputs = filter(None, map(layer.get_input, range(layer.num_inputs)))
            if not all(tensor.is_shape_tensor for tensor in inputs):
                return True
    return False


def _write_engine(engine: Any, target: Path) -> Digests:
    """Write the engine and return its checksums, which a second thread computes meanwhile."""
    with ThreadPoolExecutor(1) as thread, target.open("wb") as file:
        digests = thread.submit(digests_of, [memoryview(engine)])
        file.write(engine)
    return digests.result()


def _call_tensorrt(call: Callable[..., Any], *arguments: Any) -> Any:
    """Call the bindings, and turn C++ exceptions into a refusal. Any other is a bug of ours."""
    try:
        return call(*arguments)
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:
        raise _TensorRTException(f"TensorRT raised {type(error).__name__}: {error}") from error


def _ranges_by_profile(request: Request, inputs: list[Any]) -> list[_Profile]:
    """Return each profile's ranges. Two that differ only in non-shape tensors come out equal."""
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    size_values = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    return [
        _Profile(
            {name: shapes[name] for name in dynamic}, {name: values[name] for name in size_values}
        )
        for shapes, values in request.each_profile()
    ]


def _describe(tensor: Any) -> ExpectedOutput:
    if tensor.dtype.name not in TYPE_NAMES or tensor.shape.__len__() < 0:
        raise Refused(f"{tensor.name} has no type and rank that an engine's edge can have")
    shape = [None if size < 0 else size for size in tensor.shape]
    return ExpectedOutput(tensor.name, TYPE_NAMES[tensor.dtype.name], shape)


def _check_ports(request: Request, inputs: list[Any], outputs: list[Any]) -> None:
    """Raise `Refused` unless the ports match the request: the parser changes them silently."""
    names = [tensor.name for tensor in (*inputs, *outputs)]
    ports = [*request.shapes, *(output.name for output in request.outputs), request.status]
    if sorted(names) != sorted(filter(None, ports)):
        raise Refused(f"TensorRT's network has other inputs and outputs than the model: {names}")
    for tensor in inputs:
        name = tensor.name
        if len(tensor.shape) != len(request.shapes[name][0]):
            raise Refused(f"TensorRT gives the input {name} another rank")
        if not tensor.is_shape_tensor:
            continue
        if tensor.dtype.name not in ("INT32", "INT64"):
            raise Refused(
                f"{name} decides a size, and only integers can do so from outside an engine"
            )
        if 0 in tuple(tensor.shape):
            raise Refused(f"{name} decides a size, and TensorRT takes no range for an empty one")
        if name not in request.values or -1 in tuple(tensor.shape):
            raise Refused(f"{name} decides a size, and no range is known for its values")
    by_name = {tensor.name: tensor for tensor in outputs}
    for port in request.outputs:
        tensor = by_name[port.name]
        if (dtype := TYPE_NAMES.get(tensor.dtype.name, tensor.dtype.name)) != port.dtype:
            raise Refused(f"TensorRT makes {port.name} {dtype}, and ONNX makes it {port.dtype}")
        try:
            shape = list(tensor.shape)
        except ValueError:
            raise Refused(f"TensorRT cannot work out the rank of {port.name}") from None
        if port.shape is None:
            continue
        pairs = zip(shape, port.shape, strict=False)
        differs = any(size is not None and dim not in (-1, size) for dim, size in pairs)
        if differs or len(shape) != len(port.shape):
            raise Refused(
                f"TensorRT gives {port.name} the shape {shape}, and ONNX gives it {port.shape}"
            )


def _clean_message(message: str) -> str:
    """Strip source positions from a message, and the CUDA error that a missing driver adds."""
    message = message.split("[checkMacros.cpp")[0] or message  # unless that is all it says
    message = re.sub(r"\s*In \S+ at /\S+:\d+|\[\w+\.(?:cpp|h)::?\d*[^]]*\] ", "", message)
    message = re.sub(r"^Assertion failed: .*?: |\w+::\w+: Error Code \d+: ", "", message)
    return " ".join(message.split()).replace("( ", "(").removeprefix("Invalid Node - ")[:600]
