"""Which rules lower which operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from partitioner.model.graph import Model, bodies, detach, is_settled, walk
from partitioner.model.lowering import attention, fused, quantized, standard
from partitioner.model.lowering.emit import Emitter, NotCovered, Rule
from partitioner.model.lowering.mends import floats, indices, layers, nan, resize
from partitioner.model.simplify import Replacement
from partitioner.model.vocabulary import ATTRIBUTES

_MICROSOFT = "com.microsoft"
_MICROSOFT_OPSET = 11  # the rules use Range, and Clip with inputs
_RECURRENT = ("GRU", "LSTM", "RNN")
_STEPPED = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
_ROUNDED_INSIDE = """BatchNormalization GlobalLpPool LogSoftmax LpNormalization LpPool Mean
    MeanVarianceNormalization Pow ReduceL2 ReduceLogSum ReduceLogSumExp""".split()

# Of standard operators. The first rule that finds its fault in a node decides.
MENDS: list[tuple[Iterable[str], Rule]] = [
    (nan.ERRATIC, nan.refuse),
    (["BatchNormalization"], floats.batch_norm),
    (_STEPPED, floats.without_axes),
    (_ROUNDED_INSIDE, floats.in_float32),
    (["Gemm", "Sum"], floats.long_half_forms),
    (["Clip"], floats.clip),
    (["ConvTranspose"], layers.conv_transpose),
    (["ConvTranspose"], layers.conv_transpose_bias),
    (["Dropout"], indices.dropout),
    (["GlobalLpPool"], floats.global_lp_pool),
    (["GroupNormalization"], floats.group_norm),
    (["LayerNormalization", "RMSNormalization"], floats.stash_type),
    (["LogSoftmax"], floats.log_softmax),
    (["Loop"], indices.loop),
    (["LpPool"], layers.lp_pool),
    (["MeanVarianceNormalization"], floats.mean_variance),
    (["Mod"], floats.float_mod),
    (["OneHot"], indices.one_hot),
    (["Pad"], indices.wrapping_pad),
    (["Pow"], floats.power),
    (["Range"], floats.float_range),
    (["ReduceLogSumExp"], floats.log_sum_exp),
    (["Resize", "Upsample"], resize.resize),
    (["Slice"], indices.backward_slice),
    (["Squeeze"], indices.squeeze),
    (["TopK"], indices.top_k),
    (["Trilu"], standard.trilu),
    (_RECURRENT, layers.recurrence_settings),
    (_RECURRENT, layers.empty_sequences),
    (nan.PROPAGATING, nan.propagate),
]
EXACT: dict[tuple[str, str], Rule] = {
    ("", "Add"): standard.add_zeros,
    ("", "Attention"): standard.attention,
    ("", "LayerNormalization"): standard.layer_norm,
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
    def __init__(
        self, model: Model, keep: Callable[[ir.Node], bool], *, dequantize: bool, halving: bool
    ) -> None:
        self._model, self._keep, self._halving = model, keep, halving
        self._rules: dict[tuple[str, str], list[Rule]] = {}
        for ops, mend in MENDS:
            for op in ops:
                self._rules.setdefault(("", op), []).append(mend)
        for key, rule in (EXACT | DEQUANTIZING if dequantize else EXACT).items():
            self._rules.setdefault(key, []).append(rule)

    def __call__(self, node: ir.Node) -> Replacement | None:
        model = self._model
        rules = self._rules.get((node.domain, node.op_type), [])
        if node.domain == "" and node.op_type not in ATTRIBUTES:
            rules = [standard.function_body]
        if not rules or node.op_identifier() in model.functions or self._keep(node):
            return None
        if is_settled(node) or (node.domain == _MICROSOFT and model.opsets[""] < _MICROSOFT_OPSET):
            return None
        if any(self._keeps_its_owner_out(inner) for body in bodies(node) for inner in walk(body)):
            return None
        for rule in rules:
            emitter = Emitter(model, node, halving=self._halving)
            try:
                results = rule(emitter)
            except NotCovered:
                for unused in emitter.nodes:
                    detach(unused)
                if emitter.fault:
                    model.mistranslated[node] = emitter.fault
                    return None
            else:
                model.dequantised |= rule in DEQUANTIZING.values()
                return emitter.nodes, results
        return None

    def _keeps_its_owner_out(self, inner: ir.Node) -> bool:
        """A Loop that stays on the CPU anyway needs no mending."""
        return self._keep(inner) or (inner.domain == "" and inner.op_type not in ATTRIBUTES)
