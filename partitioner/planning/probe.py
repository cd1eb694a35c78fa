"""Asks the real TensorRT about one node with its constant operands, once per distinct signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import onnx
import onnx_ir as ir

from partitioner.engines.form import Form
from partitioner.engines.request import Reply, Request
from partitioner.model.graph import bodies, name_of, written
from partitioner.model.infer import attribute_key, small_data
from partitioner.model.kinds import numpy_type
from partitioner.planning.subgraph import Subgraphs

Ask = Callable[[Request], Reply]

# These often parse and then fail to build, so their probes build.
_BUILT = frozenset(
    """Attention DequantizeLinear If Loop NonMaxSuppression QuantizeLinear RoiAlign Scan
    TopK""".split()
)
# The parser looks at the values of these operators' float constants, not only at their shapes.
_READS_FLOATS = frozenset(
    """DequantizeLinear Dropout NonMaxSuppression OneHot Pad QuantizeLinear Range Resize
    Upsample""".split()
)


class Prober:
    def __init__(self, subgraphs: Subgraphs, ask: Ask) -> None:
        self._subgraphs, self._analysis, self._ask = subgraphs, subgraphs.analysis, ask
        self._replies: dict[Hashable, Reply] = {}

    def __call__(self, node: ir.Node) -> str | None:
        """TensorRT's words, if it refuses the node."""
        build = node.op_type in _BUILT or bool(node.domain)
        key = self._signature(node)
        if (reply := self._replies.get(key)) is not None and not reply.error:
            return None
        form = self._form(node, build)
        if reply is None:
            reply = self._replies[key] = self._ask(form.request)
        return form.restore(reply.error) or None

    def _signature(self, node: ir.Node) -> Hashable:
        """Nodes with equal signatures get the same verdict."""
        if node.attributes and bodies(node):
            return node
        operands = tuple(
            None if value is None else self._operand(node, value) for value in node.inputs
        )
        outputs = tuple(self._analysis.fact(value).fixed for value in written(node))
        return node.op_identifier(), attribute_key(node), operands, outputs

    def _operand(self, node: ir.Node, value: ir.Value) -> Hashable:
        fact, data = self._analysis.fact(value), None
        if value.const_value is not None:
            if node.op_type == "DequantizeLinear" and value is node.inputs[0]:
                data = "constant"
            elif node.op_type in _READS_FLOATS and node.op_type.endswith("Linear"):
                # A scale must be positive, and a zero point zero.
                array = value.const_value.numpy().astype(np.float32)
                data = str((bool((array > 0).all()), bool(array.any())))
            elif value.const_value.dtype.is_floating_point() and node.op_type not in _READS_FLOATS:
                data = "constant"
            else:
                data = (small_data(value) or b"").hex()
        elif (contents := self._shape_contents(value)) is not None:
            data = contents.tobytes().hex()
        return fact.kind.dtype, fact.fixed, value.const_value is None, data

    def _shape_contents(self, value: ir.Value) -> np.ndarray | None:
        """An engine computes these from shapes itself, so a probe must not see them as inputs."""
        fact = self._analysis.fact(value)
        if fact.contents is None or value in self._analysis.from_data:
            return None
        return fact.typical_contents().astype(numpy_type(fact.kind.dtype))

    def _form(self, node: ir.Node, build: bool) -> Form:
        subgraphs, outputs = self._subgraphs, written(node)
        known = {v: self._shape_contents(v) for v in subgraphs.inputs([node])}
        inputs = [value for value, contents in known.items() if contents is None]
        proto = subgraphs.as_onnx([node], inputs, outputs)
        proto.graph.initializer.extend(
            onnx.numpy_helper.from_array(contents, name_of(value))
            for value, contents in known.items()
            if contents is not None
        )
        return subgraphs.form(proto, inputs, outputs, build=build)
