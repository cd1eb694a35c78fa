"""A model as planning first sees it."""

from partitioner.graph.nodes import walk
from partitioner.model.normalise import normalise
from partitioner.options import Options


def normalised(proto, **options):
    return normalise(proto, Options.of(options))


def ops(proto):
    return [node.op_type for node in walk(normalised(proto).graph)]
