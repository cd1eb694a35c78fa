"""Our own reasons to keep a node from TensorRT, checked before its parser is asked.

Most concern nodes that TensorRT would parse and build, and then compute differently.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from partitioner.engines.flavour import Toolchain
from partitioner.model import vocabulary
from partitioner.model.graph import (
    RANDOM,
    Model,
    attribute,
    constant,
    is_always_true,
    is_if,
    operand,
    written,
)
from partitioner.model.kinds import element_name
from partitioner.model.opsets import schema
from partitioner.planning.releases import release_fault
from partitioner.planning.shapes.analysis import Analysis
from partitioner.planning.shapes.compute import windows
from partitioner.planning.shapes.facts import Operands
from partitioner.planning.shapes.size import Unknowable, hi, lo
from partitioner.planning.verdicts import Reason, Rejection

_MAX_RANK = 8
_TYPE = ir.DataType
_INT8_OPS = frozenset(
    """Cast Concat DequantizeLinear Flatten Gather Identity QuantizeLinear Reshape Shape
    Size Slice Split Squeeze Transpose Unsqueeze""".split()
)
_POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
_THROUGH_FLOAT = frozenset(
    "Pow ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Resize Upsample".split()
)


@dataclass(frozen=True)
class Rules:
    model: Model
    analysis: Analysis
    toolchain: Toolchain
    plugins: bool  # the user loaded plugins, so the parser may know foreign operators

    def __call__(self, node: ir.Node, *, shapes_known: bool = True) -> Rejection | None:
        """Shapes are not followed inside a Loop or Scan; there only the builder can judge them."""
        for reason, rule in _RULES:
            if (shapes_known or reason not in (Reason.RANK, Reason.RANGE)) and (
                words := rule(self, node)
            ):
                return Rejection(reason, words)
        return None

    def dtype(self, value: ir.Value | None) -> int:
        return 0 if value is None else self.analysis.fact(value).kind.dtype


def _values(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    yield from written(node)


def _domain(rules: Rules, node: ir.Node) -> str | None:
    if rules.model.is_standard(node):
        return None
    if node.op_identifier() in rules.model.functions:
        return "it calls a local function that could not be inlined"
    if rules.plugins and schema(node.op_type, "", vocabulary.NEWEST_OPSET) is None:
        return None
    return (
        f"{node.domain}::{node.op_type} is not a standard operator, and no rule lowers this form "
        "of it"
    )


def _random(rules: Rules, node: ir.Node) -> str | None:
    training = operand(node, 2) if node.op_type == "Dropout" else None
    mode = constant(training)
    if node.op_type in RANDOM or (training is not None and (mode is None or mode.any())):
        return "an engine cannot reproduce ONNX Runtime's seeding of random numbers"
    return None


def _operator(rules: Rules, node: ir.Node) -> str | None:
    if not node.domain and node.op_type not in vocabulary.ATTRIBUTES:
        return f"TensorRT has no {node.op_type} operator"
    return None


def _opset(rules: Rules, node: ir.Node) -> str | None:
    if (opset := rules.model.opsets[""]) > vocabulary.NEWEST_OPSET:
        return (
            f"opset {opset} is newer than {vocabulary.NEWEST_OPSET}, the last one checked against "
            "TensorRT"
        )
    return None


def _attributes(rules: Rules, node: ir.Node) -> str | None:
    for name, found in () if node.domain else node.attributes.items():
        known = name in vocabulary.ATTRIBUTES[node.op_type]
        if not known and vocabulary.IGNORED_AT.get((node.op_type, name), ()) != found.value:
            return f"TensorRT would ignore {name}={found.value!r}"
    return None


def type_problem(rules: Rules, node: ir.Node, value: ir.Value) -> str | None:
    kind, op = rules.analysis.fact(value).kind, node.op_type
    if not kind.known:
        return f"the type of {value.name!r} is unknown"
    if kind.dtype == _TYPE.DOUBLE:
        return f"{value.name!r} is float64, which TensorRT would compute as float32"
    if kind.dtype == _TYPE.INT8 and op not in _INT8_OPS:
        return f"{value.name!r} is int8, which TensorRT takes only as quantised data"
    # uint8 works only on an engine's edge, to or from a float; the planner cuts there.
    edge = kind.dtype == _TYPE.UINT8 and op == "Cast" and value.const_value is None
    packed = op == "DequantizeLinear" and value.const_value is not None and kind.dtype == _TYPE.INT4
    if kind.dtype in vocabulary.TYPES or edge or packed:
        return None
    return (
        f"{value.name!r} is {element_name(kind.dtype) if kind.dtype else kind}, which an engine "
        "cannot take here"
    )


def _types(rules: Rules, node: ir.Node) -> str | None:
    return next(filter(None, (type_problem(rules, node, value) for value in _values(node))), None)


def rank_problem(rules: Rules, value: ir.Value) -> str | None:
    shape = rules.analysis.fact(value).shape
    if shape is None:
        return (
            f"the rank of {value.name!r} is unknown or varies, and TensorRT would read it as a "
            "scalar"
        )
    if len(shape) > _MAX_RANK:
        return f"{value.name!r} has rank {len(shape)}, and TensorRT takes at most {_MAX_RANK}"
    return None


def _ranks(rules: Rules, node: ir.Node) -> str | None:
    return next(filter(None, (rank_problem(rules, value) for value in _values(node))), None)


def range_problem(rules: Rules, value: ir.Value) -> str | None:
    if any(hi(size) > 2**31 - 1 for size in rules.analysis.fact(value).shape or ()):
        return f"no bound is known for the size of {value.name!r}; give real inputs with --sample"
    return None


def _ranges(rules: Rules, node: ir.Node) -> str | None:
    return next(filter(None, (range_problem(rules, value) for value in _values(node))), None)


def _integers_through_float(rules: Rules, node: ir.Node) -> str | None:
    if node.op_type in _THROUGH_FLOAT and rules.dtype(node.inputs[0]) in (_TYPE.INT32, _TYPE.INT64):
        return f"TensorRT may compute an integer {node.op_type} in floating point, and lose digits"
    return None


def _ceil_mode(rules: Rules, node: ir.Node) -> str | None:
    if not attribute(node, "ceil_mode"):
        return None
    words = (
        "with ceil_mode=1 the last window can overhang the padding, where TensorRT and ONNX differ"
    )
    try:
        axes = windows(Operands(rules.analysis, node), list(attribute(node, "kernel_shape", ())))
    except (Unknowable, IndexError):
        return words
    divides_by_window = node.op_type == "LpPool" or attribute(node, "count_include_pad")
    for size, stride, extent, before, after in axes:
        # Whether it happens depends only on the size modulo the stride.
        for length in range(lo(size), int(min(hi(size), lo(size) + extent + stride)) + 1):
            start = -(-(length + before + after - extent) // stride) * stride
            overhangs = start + extent > length + before + after
            if start >= length + before or (overhangs and divides_by_window):
                return words
    return None


def _short_axis(rules: Rules, node: ir.Node) -> str | None:
    same = attribute(node, "auto_pad", "").startswith("SAME")
    if node.op_type not in _POOLS or same or attribute(node, "ceil_mode"):
        return None
    try:
        axes = windows(Operands(rules.analysis, node), list(attribute(node, "kernel_shape", ())))
    except (Unknowable, IndexError):
        return None  # inside a Loop, where sizes are not followed
    for size, stride, extent, before, after in axes:
        least = extent - before - after
        if max(lo(size), least - stride + 1, 1) <= min(hi(size), least - 1):
            return (
                f"an axis can be shorter than the window, where ONNX Runtime pools what there is "
                f"and TensorRT gives nothing; a range that keeps it at {least} or more avoids this"
            )
    return None


def _nonpad_lengths(rules: Rules, node: ir.Node) -> str | None:
    if node.op_type == "Attention" and operand(node, 6) is not None:
        return "TensorRT would ignore the input nonpad_kv_seqlen"
    return None


def _early_exit(rules: Rules, node: ir.Node) -> str | None:
    if node.op_type != "Loop" or len(node.outputs) <= len(node.inputs) - 2:
        return None
    first = constant(operand(node, 1))
    starts = operand(node, 1) is None or (first is not None and first.all())
    if starts and is_always_true(attribute(node, "body")):
        return None
    return (
        "the loop can end early, and TensorRT would still give its scan outputs the full trip count"
    )


def _branch_ranks(rules: Rules, node: ir.Node) -> str | None:
    if is_if(node):
        sides = [
            [rules.analysis.fact(v).shape for v in found.value.outputs]
            for found in node.attributes.values()
        ]
        if any(a is None or b is None or len(a) != len(b) for a, b in zip(*sides, strict=True)):
            return "its branches do not return the same ranks"
    return None


_RULES: list[tuple[Reason, Callable[[Rules, ir.Node], str | None]]] = [
    (Reason.DOMAIN, _domain),
    (Reason.RANDOM, _random),
    (Reason.OPERATOR, _operator),
    (Reason.MISTRANSLATED, _opset),
    (Reason.MISTRANSLATED, _attributes),
    (Reason.TYPE, _types),
    (Reason.RANK, _ranks),
    (Reason.RANGE, _ranges),
    (Reason.RANK, _branch_ranks),
    (Reason.MISTRANSLATED, lambda rules, node: rules.model.mistranslated.get(node)),
    (
        Reason.MISTRANSLATED,
        lambda rules, node: release_fault(rules.toolchain, rules.analysis, node),
    ),
    (Reason.MISTRANSLATED, _integers_through_float),
    (Reason.MISTRANSLATED, _ceil_mode),
    (Reason.MISTRANSLATED, _short_axis),
    (Reason.MISTRANSLATED, _nonpad_lengths),
    (Reason.MISTRANSLATED, _early_exit),
]
