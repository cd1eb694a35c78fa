"""Finds the weights that are others transposed or rounded, so that a bundle stores only one.

They are compared by value, so it does not matter whether the exporter, folding or conversion to
float16 made the copy. The block that reads a copy gets a node that computes it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from partitioner.graph.model import Model
from partitioner.graph.nodes import LooseNode, walk
from partitioner.graph.weights import EmbeddedTensor, open_weight
from partitioner.planning.float16_conversion import Float16Converter

_LEAST_BYTES = 1 << 20  # a smaller copy is not worth another node
_FLOATS = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_TAKE_ANY_OPERAND = "MatMul", "Gemm", "Transpose"  # TensorRT may want others' weights stored
_SAMPLE, _ROWS = 16, 256

Readers = dict[ir.Value, list[ir.Node]]


def weight_readers(nodes: Iterable[ir.Node]) -> Readers:
    """Return the readers of each large float constant, bodies included, in order of first use."""
    readers = defaultdict(list)
    for node in walk(nodes):
        for value in node.inputs:
            if value is None or (tensor := value.const_value) is None:
                continue
            if tensor.dtype in _FLOATS and tensor.nbytes >= _LEAST_BYTES:
                readers[value].append(node)
    return dict(readers)


def weight_array(value: ir.Value) -> NDArray[Any]:
    """Return a constant's data. One in a file is mapped, since few of its pages may matter."""
    tensor = value.const_value
    assert tensor is not None
    if isinstance(tensor, ir.ExternalTensor | EmbeddedTensor):
        with open_weight(tensor) as file:
            shape = tuple(tensor.shape.numpy())
            return np.memmap(file, tensor.dtype.numpy(), "r", tensor.offset or 0, shape)
    return tensor.numpy()


class DerivedWeights:
    """Finds weights that are transposed or rounded copies of others. Compares each pair once."""

    def __init__(self, model: Model, converter: Float16Converter) -> None:
        self._model, self._converter = model, converter
        self._is_rounded: dict[tuple[ir.Value, ir.Value], bool] = {}

    def deriving_nodes(
        self, nodes: Sequence[ir.Node], kept: Container[ir.Value] = ()
    ) -> dict[ir.Node, ir.Value]:
        """Return nodes that compute the copies that `nodes` read, other than those `kept`.

        They come in order, each with the constant for whose sake it runs.
        """
        transposes = {}
        stored: dict[ir.Value, ir.Value | None] = {}  # and what each is for, if it may be computed
        for value, readers in weight_readers(nodes).items():
            if value in kept or not _may_be_computed(readers):
                stored[value] = None
            elif (source := self._transposed_from(value)) is None:
                stored[value] = value
            else:
                transposes[_deriving_node("Transpose", source, value, perm=[1, 0])] = value
                stored.setdefault(source, value)
        casts = {}
        float32 = [value for value in stored if _dtype(value) == ir.DataType.FLOAT]
        for value, wanted in stored.items():
            if wanted is not None and _dtype(value) == self._converter.dtype:
                sources = (weight for weight in float32 if self._rounds_to(weight, value))
                if (source := next(sources, None)) is not None:
                    casts[_deriving_node("Cast", source, value, to=self._converter.dtype)] = wanted
        return casts | transposes

    def _transposed_from(self, value: ir.Value) -> ir.Value | None:
        """Return the stored matrix of which this one is the transpose, or None."""
        original = self._converter.original(value)
        source = self._transposed.get(original)
        return source if source is None or original is value else self._converter.as_float16(source)

    @cached_property
    def _transposed(self) -> dict[ir.Value, ir.Value]:
        """The matrix to store for each transposed copy in the model, so all blocks choose alike."""
        readers = weight_readers(self._model.graph)
        matrices = [value for value in readers if len(_shape(value)) == 2]
        shapes = {_shape(value) for value in matrices}
        alike: dict[Hashable, list[ir.Value]] = defaultdict(list)
        sources = {}
        for value in sorted(matrices, key=lambda matrix: _may_be_computed(readers[matrix])):
            if _shape(value)[::-1] not in shapes:
                continue
            array = weight_array(value)
            others = alike[array.dtype, *sorted(array.shape), array.diagonal()[:_SAMPLE].tobytes()]
            if any(_are_equal(weight_array(m), array) for m in others):
                continue  # it has the same file
            source = next((m for m in others if _are_equal(weight_array(m).T, array)), None)
            if source is None:
                others.append(value)
            else:
                sources[value] = source
        return sources

    def _rounds_to(self, fp32: ir.Value, fp16: ir.Value) -> bool:
        if _shape(fp32) != _shape(fp16):
            return False
        if (fp32, fp16) not in self._is_rounded:
            self._is_rounded[fp32, fp16] = _are_equal(weight_array(fp32), weight_array(fp16))
        return self._is_rounded[fp32, fp16]


def _may_be_computed(readers: Iterable[ir.Node]) -> bool:
    """Whether all these readers take a computed operand in place of a stored weight."""
    return all(node.op_type in _TAKE_ANY_OPERAND and not node.domain for node in readers)


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def _dtype(value: ir.Value) -> ir.DataType:
    assert value.const_value is not None
    return value.const_value.dtype


def _are_equal(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether the bits are equal once `one` has the type of `other`. It stops at a difference."""
    if one.shape != other.shape:
        return False
    if one.ndim == 2:  # a transposed matrix is far quicker to read in squares than in rows
        parts: Iterable[Any] = itertools.product(*map(_slices, one.shape))
    else:
        parts = _slices(len(one))
    with np.errstate(over="ignore"):
        return all(one[i].astype(other.dtype).tobytes() == other[i].tobytes() for i in parts)


def _slices(length: int) -> list[slice]:
    return [slice(start, start + _ROWS) for start in range(0, length, _ROWS)]


def _deriving_node(op: str, source: ir.Value, copy: ir.Value, **attributes: Any) -> ir.Node:
    return LooseNode(ir.node(op, [], attributes, name=f"{copy.name}/{op}"), [source], [copy])
