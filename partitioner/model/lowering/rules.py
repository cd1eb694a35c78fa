"""Which rule lowers which operator."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from partitioner.model.graph import Model, detach
from partitioner.model.lowering import attention, fused, quantized, standard
from partitioner.model.lowering.emit import Emitter, NotCovered, Rule
from partitioner.model.simplify import Replacement
from partitioner.model.vocabulary import ATTRIBUTES

_MICROSOFT = "com.microsoft"
_MICROSOFT_OPSET = 11  # the rules use Range, and Clip with inputs

EXACT: dict[tuple[str, str], Rule] = {
    ("", "Add"): standard.add_zeros,
    ("", "Attention"): standard.attention,
    ("", "LayerNormalization"): standard.layer_norm,
    ("", "Trilu"): standard.trilu,
    (_MICROSOFT, "Attention"): attention.attention,
    (_MICROSOFT, "BiasGelu"): fused.gelu,
    (_MICROSOFT, "EmbedLayerNormalization"): fused.embed_layer_norm,
    (_MICROSOFT, "FastGelu"): fused.fast_gelu,
    (_MICROSOFT, "FusedConv"): fused.fused_conv,
    (_MICROSOFT, "FusedMatMul"): fused.fused_matmul,
    (_MICROSOFT, "Gelu"): fused.gelu,
    (_MICROSOFT, "QuickGelu"): fused.quick_gelu,
    (_MICROSOFT, "SkipLayerNormalization"): fused.skip_layer_norm,
}
DEQUANTIZING: dict[tuple[str, str], Rule] = {
    ("", "DequantizeLinear"): quantized.dequantize_linear,
    ("", "Mul"): quantized.rescaled_product,
    (_MICROSOFT, "DynamicQuantizeLSTM"): quantized.dynamic_quantize_lstm,
    (_MICROSOFT, "DynamicQuantizeMatMul"): quantized.dynamic_quantize_matmul,
    (_MICROSOFT, "MatMulIntegerToFloat"): quantized.matmul_integer_to_float,
}


class Lowering:
    def __init__(self, model: Model, keep: Callable[[ir.Node], bool], dequantize: bool) -> None:
        self._model, self._keep = model, keep
        self._rules = EXACT | DEQUANTIZING if dequantize else EXACT

    def __call__(self, node: ir.Node) -> Replacement | None:
        model = self._model
        rule = self._rules.get((node.domain, node.op_type))
        if rule is None and node.domain == "" and node.op_type not in ATTRIBUTES:
            rule = standard.function_body
        if rule is None or node.op_identifier() in model.functions or self._keep(node):
            return None
        if node.domain == _MICROSOFT and model.opsets[""] < _MICROSOFT_OPSET:
            return None
        emitter = Emitter(model, node)
        try:
            return emitter.nodes, rule(emitter)
        except NotCovered:
            for unused in emitter.nodes:
                detach(unused)
            return None
