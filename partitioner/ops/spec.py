"""OpSpec, which holds what we know of an operator.

TensorRT's parser ignores the domain, the opset and any attribute that it does not know, so an
OpSpec lists what is allowed. That is necessary, not sufficient: the parser is asked too. ONNX
Runtime is the reference wherever TensorRT or ONNX's own inference says otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from partitioner.engines.request import Inexact
from partitioner.graph.nodes import small_data
from partitioner.ops.emit import Rule
from partitioner.ops.guarding import GuardRule
from partitioner.ops.operands import Operands, Shapes, SizeOperands
from partitioner.ops.work import Work, per_element
from partitioner.tensors.value_types import Dims, ValueType

MICROSOFT = "com.microsoft"
NEWEST_OPSET = 28  # the last that has been swept


class Trait(Flag):
    NONE = 0
    TAKES_INT8 = auto()  # as quantised data
    READS_ONLY_SHAPE = auto()
    NEVER_FOLDED = auto()  # TensorRT recognises quantised weights by these nodes
    OPTIONAL_OUTPUTS = auto()  # TensorRT refuses all but the first, so unread ones are dropped
    PROBE_BUILDS = auto()  # it often parses, and then fails to build
    FAILS_ON_SIZES_FROM_DATA = auto()  # often, in an engine that computes such a size itself
    HIDES_A_PRODUCT = auto()  # TensorRT computes it with one, though ONNX defines it without
    REWRITE_ADDS_WORK = auto()  # which the CPU, running the user's node, would not do
    TESTS_FOR_NAN = auto()
    COMPARES = auto()  # of a value with itself or with infinity, it is such a test too
    ENDS_NAN_SEARCH = auto()  # a test behind it says nothing of the values before it


class Half(Flag):
    """How an operator fares in float16, and what it does to the values around it."""

    NONE = 0
    SAFE = auto()
    EXPANDS_RANGE = auto()  # its result may lie far outside the range of float16
    SQUARES = auto()  # so may its result when both operands are one value
    RESTORES_RANGE = auto()  # its result is in range again, whatever it read
    NEEDS_EXACT = auto()  # a rounding error in its operand changes a whole number
    CONVERTS = auto()  # a cast: the same holds unless its result is a float
    POSITIONAL = auto()  # it turns sizes and positions into others
    PERIODIC = auto()  # only the low digits of a large angle matter
    CARRIES_ANGLES = auto()  # its operands are part of any angle that it makes
    KEEPS_ERRORS = auto()  # where its result must be exact, so must its operands
    NEEDS_CONSTANTS = auto()  # safe only if its parameters can be folded with its epsilon
    SCALES = auto()  # a Q or DQ: safe if its scales are, and only together with its product
    ARITHMETIC = POSITIONAL | CARRIES_ANGLES | KEEPS_ERRORS


class Refusal(NamedTuple):
    """A form that TensorRT accepts and then computes differently, and that no rewrite avoids."""

    finds: Callable[[Operands], str | None]  # the reason, if the node has that form
    since: Mapping[str, tuple[int, ...]] | None = None  # per flavour, the first release; else all
    across_profiles: bool = False  # it asks what varies in the engine, and not within each profile


def trust_fully(node: ir.Node, operands: Sequence[Dims | None], inferred: Dims) -> Dims | None:
    """Keep the shape that ONNX has inferred."""
    return inferred


def trust_if_static(node: ir.Node, operands: Sequence[Dims | None], inferred: Dims) -> Dims | None:
    """Keep the inferred sizes only if all operands are static, and otherwise just the rank.

    The inference of some rarer operators reads an unknown size as 0, and gives a wrong size.
    """
    if any(dims is None or None in dims for dims in operands):
        return (None,) * len(inferred)
    return inferred


def nan_from_first(x: Operands) -> Sequence[int]:
    """Say, as an OpSpec's `spreads_nan`, that NaN spreads from the first operand."""
    return (0,)


def nan_from_first_two(x: Operands) -> Sequence[int]:
    """Say, as an OpSpec's `spreads_nan`, that NaN spreads from the first two operands."""
    return 0, 1


def by_values(node: ir.Node, operand: ir.Value) -> Hashable:
    """Return a constant operand's probe key: its data, if it is small."""
    return small_data(operand) or b""


def by_integers(node: ir.Node, operand: ir.Value) -> Hashable:
    """Return a probe key that ignores float data. Most parsers look only at its shape."""
    assert operand.const_value is not None
    return "float" if operand.const_value.dtype.is_floating_point() else by_values(node, operand)


@dataclass(frozen=True)
class OpSpec:
    names: str  # the operators that it describes, between spaces
    domain: str = ""

    # What TensorRT takes.
    attributes: str | None = None  # those that may be set; None if TensorRT lacks the operator
    ignored: Mapping[str, object] = field(default_factory=dict)  # others, at a harmless value
    also_takes: Callable[[ir.Value, int], bool] | None = None  # a value of a type beyond the usual
    refusals: Sequence[Refusal] = ()
    probe_key: Callable[[ir.Node, ir.Value], Hashable] = by_integers  # what it sees of a constant

    # Rewrites. The first rule that applies to a node decides.
    correctness_rewrites: Sequence[Rule] = ()  # of forms that TensorRT computes wrongly
    lowering: Rule | None = None  # of forms that it refuses
    alternative_lowering: Rule | None = None  # for a node on which TensorRT has failed
    guard: GuardRule | None = None  # for data on which an engine differs from ONNX Runtime

    # Sizes.
    trust: Callable[[ir.Node, Sequence[Dims | None], Dims], Dims | None] = trust_if_static
    """How much of a shape that ONNX infers holds in ONNX Runtime too."""
    types: Callable[[ir.Node, Sequence[ValueType]], list[ValueType]] | None = None
    """The types of its results, if neither ONNX nor ONNX Runtime knows the operator."""
    rank_from: int | None = None  # the operand whose length is the result's rank
    shape: Callable[[SizeOperands], Shapes] | None = None
    sized_by: tuple[int, ...] = ()  # the operands whose contents decide the shape
    contents: Callable[[SizeOperands, ValueType], Any] | None = None  # of a small result
    appends_to: Callable[[ir.Node], Mapping[int, int]] | None = None
    """The operands that it lengthens, as it does a decoder's cache, each with the axis."""
    lengths: int | None = None  # the operand that holds lengths along the first one's first axis

    # Running it.
    work: Callable[[Operands], Work] = per_element
    pointwise: bool = False  # TensorRT computes a chain of such nodes in one kernel
    regions: Callable[[ir.Node], Sequence[ir.Graph]] = lambda node: ()  # bodies the host can run
    kernel: Callable[[Operands], dict[str, Any] | None] | None = None  # our kernel's settings
    random: Callable[[ir.Node], bool] | None = None

    # Numbers.
    half: Half = Half.NONE
    half_operands: int | None = None  # how many may be float16; later ones are always float32
    inexact: Inexact = Inexact.NO
    spreads_nan: Callable[[Operands], Sequence[int]] | None = None
    """The operands from which any NaN or infinity puts one of the two into the first result."""

    traits: Trait = Trait.NONE
    sweep: str = ""  # the recipe in tests/support/sweep that draws its operands


supported = partial(OpSpec, attributes="", trust=trust_fully)
"""An operator that TensorRT takes. The sweep checks both that, and its inferred shapes."""
