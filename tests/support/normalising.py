"""A model as planning first sees it."""

from partitioner.model.graph import walk
from partitioner.model.load import load
from partitioner.model.normalise import simplify, tidy


def normalised(proto):
    prepared = tidy(load(proto))
    simplify(prepared, lambda node: False)
    return prepared


def ops(proto):
    return [node.op_type for node in walk(normalised(proto).graph)]
