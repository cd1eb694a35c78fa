"""Rewrites chosen nodes to compute in float16. Values keep their names and types at the edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import Model, Reads

SAFE = frozenset(
    """Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose DepthToSpace
    Div Dropout Einsum Elu Erf Expand Flatten GRU Gather GatherElements GatherND Gelu
    Gemm GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity LSTM LeakyRelu
    MatMul Max MaxPool Min Mish Mul Neg PRelu Pad RNN ReduceMax ReduceMin Relu Reshape
    Resize Selu Shape Sigmoid Size Slice SpaceToDepth Split Squeeze Sub Sum Tanh Tile
    Transpose Trilu Unsqueeze Where""".split()
)
HALF_OPERANDS = {"Resize": 1, "Dropout": 1}  # their later operands are always float32


class Halver:
    """The model is not changed, and each weight is converted once."""

    def __init__(self, model: Model, is_float: Callable[[ir.Value], bool]) -> None:
        self._model, self._is_float, self._reads = model, is_float, Reads()
        self._halves: dict[ir.Value, ir.Value] = {}

    def __call__(
        self,
        nodes: Sequence[ir.Node],
        outputs: Sequence[ir.Value],
        chosen: Callable[[ir.Node], bool],
    ) -> list[tuple[ir.Node, ir.Node]]:
        """Each new node, with the old node that it serves."""
        result: list[tuple[ir.Node, ir.Node]] = []
        halved: set[ir.Value] = set()  # those that exist in float16 so far
        only_half: dict[ir.Value, ir.Node] = {}

        def cast(source: ir.Value, name: str | None, to: ir.DataType, owner: ir.Node) -> None:
            made = ir.node(
                "Cast", [source], {"to": to}, outputs=[ir.Value(name=name)], name=f"{name}/Cast"
            )
            result.append((made, owner))

        def restore(values: Sequence[ir.Value]) -> None:
            for value in values:
                if value in only_half:
                    cast(self._half(value), value.name, ir.DataType.FLOAT, only_half.pop(value))

        for node in nodes:
            if not chosen(node):
                restore(self._reads(node))
                result.append((node, node))
                continue
            inputs = list(node.inputs)
            for index, value in enumerate(inputs):
                if value is None or not self._is_float(value):
                    continue
                if index >= HALF_OPERANDS.get(node.op_type, len(inputs)):
                    restore([value])
                    continue
                inputs[index] = self._half(value)
                if value not in halved and value.const_value is None:
                    cast(value, self._half(value).name, ir.DataType.FLOAT16, node)
                    halved.add(value)
            floats = [value for value in node.outputs if value.name and self._is_float(value)]
            halved.update(floats)
            only_half.update(dict.fromkeys(floats, node))
            made = [ir.Value(name=(self._half(v) if v in floats else v).name) for v in node.outputs]
            result.append(
                (
                    ir.Node(
                        "", node.op_type, inputs, node.attributes, outputs=made, name=node.name
                    ),
                    node,
                )
            )
        restore(outputs)
        return result

    def _half(self, value: ir.Value) -> ir.Value:
        if value not in self._halves:
            tensor = value.const_value
            self._halves[value] = ir.Value(
                name=self._model.names.claim(f"{value.name}/float16"),
                const_value=None
                if tensor is None
                else ir.tensor(tensor.numpy().astype(np.float16)),
            )
        return self._halves[value]
