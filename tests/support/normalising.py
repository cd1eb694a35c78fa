"""A model as planning first sees it."""

from partitioner.engines.onnx_runtime import OrtModel
from partitioner.graph.nodes import walk
from partitioner.model.normalise import normalise
from partitioner.options import Options


def normalised(proto, **options):
    return normalise(proto, Options.of(options), OrtModel)


def ops(proto):
    return [node.op_type for node in walk(normalised(proto).graph)]
