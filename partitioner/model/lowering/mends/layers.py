"""Windows and recurrences whose settings TensorRT reads in another way than ONNX Runtime."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import attribute, constant, producer
from partitioner.model.infer import kind_in
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require

_PLAIN_ACTIVATIONS = frozenset({"Relu", "Sigmoid", "Softsign", "Tanh"})
_SAME_DEFAULTS = frozenset({"Elu", "HardSigmoid", "LeakyRelu"})  # in GRU and LSTM, not in RNN


def conv_transpose(e: Emitter) -> Results:
    """Writes out the padding that ONNX Runtime derives."""
    mode, wanted = e.attribute("auto_pad", "NOTSET"), e.attribute("output_shape")
    require(wanted or mode not in ("NOTSET", ""))
    e.mends("TensorRT derives another padding from auto_pad and output_shape than ONNX Runtime")
    kernel = e.static(e.dims(e.input(1))[2:])
    strides, dilations = (
        e.attribute(name) or [1] * len(kernel) for name in ("strides", "dilations")
    )
    extra = np.array(e.attribute("output_padding") or [0] * len(kernel))
    excess = (np.array(kernel) - 1) * dilations + 1 + extra - strides  # over size * stride
    if wanted:
        excess += np.multiply(e.static(e.dims(e.input(0))[2:]), strides) - wanted[-len(kernel) :]
        extra -= np.minimum(excess, 0)
        require((extra < np.maximum(strides, dilations)).all())
    total = np.maximum(excess, 0) if wanted or mode != "VALID" else 0 * excess
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    pads = np.concatenate([before, total - before]).tolist()
    return e.amended(auto_pad=None, output_shape=None, pads=pads, output_padding=extra.tolist())


def conv_transpose_bias(e: Emitter) -> Results:
    x, weights, bias = (e.input(index) for index in range(3))
    extra = e.attribute("output_padding", ())
    require(any(extra) and (weights.const_value is None or bias.const_value is None))
    e.mends("TensorRT leaves a bias that is not constant out of the output_padding")
    y = e("ConvTranspose", x, weights, **e.node.attributes)
    return [e("Add", y, e("Reshape", bias, e.const([-1] + [1] * len(extra))))]


def lp_pool(e: Emitter) -> Results:
    """TensorRT scales an average by the whole window, even one that overhangs.

    Zeros add nothing to a norm, so the overhang becomes padding. That needs no window to lie
    wholly in it; a rule of the planner judges the other forms by their sizes.
    """
    require(e.attribute("ceil_mode") and e.attribute("auto_pad", "NOTSET") == "NOTSET")
    kernel = np.array(e.attribute("kernel_shape", ()))
    before, after = np.reshape(e.attribute("pads") or [0] * 2 * len(kernel), (2, -1))
    after = after + (e.attribute("strides") or [1] * len(kernel)) - 1
    require((after < kernel).all() and max(e.attribute("dilations") or [1]) == 1)
    return e.amended(ceil_mode=None, pads=[*before.tolist(), *after.tolist()])


def recurrence_settings(e: Emitter) -> Results:
    """There is no spelling of these that both read alike."""
    op, others = e.node.op_type, set(e.attribute("activations", ())) - _PLAIN_ACTIVATIONS
    given = e.attribute("activation_alpha") or e.attribute("activation_beta")
    if others and (given or op == "RNN" or others - _SAME_DEFAULTS):
        e.mends(f"TensorRT and ONNX Runtime give {min(others)} different parameters")
    elif op == "LSTM" and e.attribute("clip") is not None:
        e.mends("TensorRT also clips the cell state, and ONNX Runtime does not")
    raise NotCovered


def empty_sequences(e: Emitter) -> Results:
    """A sequence of length 0 ends in a state of zeros."""
    inputs, lengths = list(e.node.inputs), e.optional(4)
    states = [index for index in (5, 6) if not _is_zero(e.optional(index))]
    require(states and not e.attribute("layout"))
    if lengths is None:
        require(not (kind_in(e.model, e.input(0)).dims or [None])[0])
    else:
        require(lengths.const_value is None or 0 in e.numbers(lengths))
    e.mends("for a sequence of length 0, TensorRT returns the initial state")
    counts = e.size(e.input(0), 0) if lengths is None else e.unsqueeze(lengths, 1)
    runs = e.cast(e.cast(counts, ir.DataType.BOOL), ir.DataType.from_numpy(e.float_type()))
    for index in states:
        inputs[index] = e("Mul", e.input(index), runs)
    results = e.amended(inputs)
    e.settled(results[0])
    return results


def _is_zero(value: ir.Value | None) -> bool:
    """Whether an initial state is absent, or zeros as exporters write them."""
    while (step := producer(value, "Expand", "Slice")) is not None:
        value = step.inputs[0]
    if (fill := producer(value, "ConstantOfShape")) is not None:
        return attribute(fill, "value") is None or not attribute(fill, "value").numpy().any()
    return value is None or ((array := constant(value)) is not None and not array.any())
