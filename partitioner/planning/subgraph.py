"""Some nodes of the model as ONNX, and as a request to TensorRT."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from partitioner.engines.form import Form, engine_form
from partitioner.engines.request import Range
from partitioner.model.extract import extract
from partitioner.model.graph import Model, Reads, name_of
from partitioner.model.weights import WeightStore
from partitioner.planning.shapes.analysis import Analysis
from partitioner.planning.shapes.size import is_sampled, opt, origins


@dataclass(frozen=True)
class Subgraphs:
    model: Model
    analysis: Analysis
    store: WeightStore
    tf32: bool
    reads: Reads = field(default_factory=Reads)

    def inputs(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """What the nodes read from elsewhere, constants aside, in order of first use."""
        own = {value for node in nodes for value in node.outputs}
        read = (value for node in nodes for value in self.reads(node))
        return [v for v in dict.fromkeys(read) if v not in own and v.const_value is None]

    def as_onnx(
        self, nodes: Iterable[ir.Node], inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]
    ) -> onnx.ModelProto:
        """Its edges declare only what holds for every feed, so it also runs out of range."""
        fact = self.analysis.fact
        return extract(
            self.model,
            nodes,
            {value: fact(value).kind for value in inputs},
            {value: fact(value).kind for value in outputs},
            self.store.write,
        )

    def shape_ranges(self, inputs: Iterable[ir.Value]) -> dict[str, Range]:
        return {
            name_of(v): span
            for v in inputs
            if (span := self.analysis.fact(v).shape_range) is not None
        }

    def value_ranges(self, inputs: Iterable[ir.Value]) -> dict[str, Range]:
        return {
            name_of(v): span
            for v in inputs
            if (span := self.analysis.fact(v).value_range) is not None
        }

    def form(
        self,
        twin: onnx.ModelProto,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        *,
        build: bool = True,
    ) -> Form:
        certain = [
            [
                None if origins([size]) or is_sampled([size]) else max(opt(size), 0)
                for size in self.analysis.fact(value).shape or ()
            ]
            for value in outputs
        ]
        shapes, values = self.shape_ranges(inputs), self.value_ranges(inputs)
        strict = self.model.tests_for_nan
        return engine_form(
            twin, shapes, values, certain, build=build, tf32=self.tf32, strict_nans=strict
        )
