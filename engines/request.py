"""What the builder is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntFlag, auto
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from partitioner.system.dtypes import dtype_named
from partitioner.tensors.ranges import Range


def input_name(index: int) -> str:
    """Return an input's name in an engine. It is positional, so equal blocks share an engine."""
    return f"input_{index}"


def output_name(index: int) -> str:
    return f"output_{index}"


class Profile(msgspec.Struct):
    """One of an engine's optimisation profiles."""

    ranges: dict[str, Range]
    value_ranges: dict[str, Range]


def spanning(profiles: Sequence[Mapping[str, Range]]) -> dict[str, Range]:
    """Return, for each tensor, the least range that holds all of its ranges, with the first opt."""
    spans = {}
    for name, first in profiles[0].items():
        lows, _, highs = zip(*(profile[name] for profile in profiles), strict=True)
        low = [min(sizes) for sizes in zip(*lows, strict=True)]
        high = [max(sizes) for sizes in zip(*highs, strict=True)]
        spans[name] = Range(low, first.opt, high)
    return spans


class ExpectedOutput(msgspec.Struct, frozen=True):
    """An output as ONNX defines it, to compare with what the parser makes of it."""

    name: str
    dtype: str  # NumPy's name
    shape: list[int | None] | None  # at the opt shapes; None where that is not certain


class BuilderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The builder's settings. Every request carries them, and a plan keeps them for `rebuild`."""

    tf32: bool = False
    strict_nans: bool = False  # the builder may not simplify `x - x` or `0 * x`
    workspace: float | None = None  # in MiB
    optimization_level: int | None = None
    sparsity: bool = False
    weight_streaming: bool = False
    hardware_compatibility: str = "none"

    def without_tf32(self) -> Self:
        return msgspec.structs.replace(self, tf32=False)


def builder_fields(source: object) -> dict[str, Any]:
    """Return the source's attributes that `BuilderConfig` has too, unless they are None."""
    fields = {name: getattr(source, name, None) for name in BuilderConfig.__struct_fields__}
    return {name: value for name, value in fields.items() if value is not None}


class Request(BuilderConfig, frozen=True):
    """Everything that decides the engine. The model names its large weights by their contents."""

    model: bytes
    shapes: dict[str, Range]
    values: dict[str, Range]  # for the inputs that may turn out to be shape tensors
    outputs: list[ExpectedOutput]
    build: bool  # False only parses
    # The shapes and values of each profile. If there are any, the two above only span them.
    profiles: list[tuple[dict[str, Range], dict[str, Range]]] = []
    detailed: bool = False  # the engine can say which nodes each of its layers computes
    describe: bool = False  # only parse, and reply with the outputs as the parser has them
    status: str = ""  # the name of the guards' flag: one more output, after those above

    def each_profile(self) -> list[tuple[dict[str, Range], dict[str, Range]]]:
        return self.profiles or [(self.shapes, self.values)]


class Reply(msgspec.Struct, frozen=True):
    error: str = ""  # empty if all went well
    node: int = -1  # the index in the graph of the node that the parser blames
    shape_inputs: list[str] = []
    capturable: bool = False  # it allocates nothing while it runs, so a CUDA graph can hold it
    transient: bool = False  # it may not happen again, so it must not be remembered
    seconds: float = 0
    profiles: list[int] = []  # for each of the request's, the engine's profile that serves it
    sha256: str = ""  # of the engine, if it was written
    xxh128: str = ""
    outputs: list[ExpectedOutput] = []  # if the request was to describe them
    quoted: bool = False  # `error` is TensorRT's message, not ours


class PackedArray(msgspec.Struct, frozen=True):
    """An array on its way to or from the worker."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> PackedArray:
        return cls(array.dtype.name, array.shape, array.tobytes())

    def array(self) -> NDArray[Any]:
        return np.frombuffer(self.data, dtype_named(self.dtype)).reshape(self.shape)


class Inexact(IntFlag):
    """Why two right results of an operator can differ by more than one rounding."""

    NO = 0
    SUMS = auto()  # its terms may cancel, so its tolerance is how far rounding moves them
    TF32 = auto()  # TensorRT may round its operands to TF32
    APPROXIMATED = auto()  # ONNX Runtime is right to a few roundings of 1, however small the result
    RECURRENT = auto()  # it rounds its gates, which lie near 1, at every step
    QUANTISES = auto()  # in float16, a quotient can be rounded onto a tie
    RESAMPLES = auto()  # only its first operand is data; the others decide positions


class Mismatch(msgspec.Struct, frozen=True):
    node: int  # its index in the graph
    message: str


class Divergence(msgspec.Struct, frozen=True):
    """A node whose result in 16 bits is far from its result in float32."""

    node: int
    message: str
    overflows: bool = False


class NetworkCheck(msgspec.Struct, frozen=True):
    """How a network compares with its fallback model, on one set of inputs."""

    mismatches: list[Mismatch] = []  # in the order of the nodes
    unchecked: str = ""  # why nothing was compared, if so
    inputs_at_fault: bool = False  # others might allow a comparison
    transient: bool = False
