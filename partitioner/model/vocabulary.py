"""The part of ONNX that TensorRT is known to read as ONNX means it.

TensorRT's parser ignores the domain, the opset and any attribute that it does not know, so these
are lists of what is allowed. Being listed is necessary, not sufficient: the parser is asked too.
"""

from onnx import TensorProto

NEWEST_OPSET = 28

TYPES = frozenset(
    {
        TensorProto.FLOAT,
        TensorProto.FLOAT16,
        TensorProto.INT8,
        TensorProto.INT32,
        TensorProto.INT64,
        TensorProto.BOOL,
    }
)
"""Element types that can lie anywhere in an engine, and on its edge."""

_TABLE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Erf Exp Expand Floor
        GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSwish Identity IsNaN Less
        LessOrEqual Log MatMul Max Mean Min Mish Mul Neg Not Or PRelu Pow Range Reciprocal Relu
        Round Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Sub Sum Tan Tanh Tile Where Xor:;
    ArgMax ArgMin: axis keepdims select_last_index;
    Attention: is_causal kv_num_heads q_num_heads scale;
    AveragePool: auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides;
    BatchNormalization: epsilon momentum;
    BlackmanWindow HammingWindow HannWindow: output_datatype periodic;
    Cast: saturate to;
    CastLike: saturate;
    Celu Elu LeakyRelu Swish ThresholdedRelu: alpha;
    Clip: max min;
    Concat Flatten Gather GatherElements Hardmax LogSoftmax OneHot Scatter Softmax: axis;
    ConstantOfShape: value;
    Conv: auto_pad dilations group kernel_shape pads strides;
    ConvTranspose: auto_pad dilations group kernel_shape output_padding output_shape pads
        strides;
    CumSum: exclusive reverse;
    DepthToSpace: blocksize mode;
    DequantizeLinear: axis block_size output_dtype;
    Dropout: ratio seed;
    Einsum: equation;
    EyeLike: dtype k;
    GRU: activation_alpha activation_beta activations clip direction hidden_size
        linear_before_reset;
    GatherND: batch_dims;
    Gelu: approximate;
    Gemm: alpha beta transA transB;
    GlobalLpPool: p;
    GridSample: align_corners mode padding_mode;
    GroupNormalization: epsilon num_groups stash_type;
    HardSigmoid: alpha beta;
    If: else_branch then_branch;
    InstanceNormalization: epsilon;
    IsInf: detect_negative detect_positive;
    LRN: alpha beta bias size;
    LSTM RNN: activation_alpha activation_beta activations clip direction hidden_size;
    LayerNormalization RMSNormalization: axis epsilon stash_type;
    Loop: body;
    LpNormalization: axis p;
    LpPool: auto_pad ceil_mode dilations kernel_shape p pads strides;
    MaxPool: auto_pad ceil_mode dilations kernel_shape pads storage_order strides;
    MeanVarianceNormalization Squeeze Unsqueeze: axes;
    Mod: fmod;
    NonMaxSuppression: center_point_box;
    NonZero:;
    Pad: mode pads value;
    QuantizeLinear: axis block_size output_dtype saturate;
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare: axes keepdims noop_with_empty_axes;
    Reshape: allowzero;
    Resize: antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
        extrapolation_value keep_aspect_ratio_policy mode nearest_mode;
    ReverseSequence: batch_axis time_axis;
    RoiAlign: coordinate_transformation_mode mode output_height output_width sampling_ratio
        spatial_scale;
    RotaryEmbedding: interleaved num_heads rotary_embedding_dim;
    STFT: onesided;
    Scan: body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes
        scan_output_directions;
    ScatterElements: axis reduction;
    ScatterND: reduction;
    Selu: alpha gamma;
    Shape: end start;
    Shrink: bias lambd;
    Slice: axes ends starts;
    SpaceToDepth: blocksize;
    Split: axis num_outputs split;
    TensorScatter: axis mode;
    TopK: axis k largest sorted;
    Transpose: perm;
    Trilu: upper;
    Upsample: mode scales;
"""

ATTRIBUTES: dict[str, frozenset[str]] = {
    op: frozenset(attributes.split())
    for ops, _, attributes in (row.partition(":") for row in _TABLE.split(";"))
    for op in ops.split()
}
"""The known operators, and the attributes that each may set."""

IGNORED_AT: dict[tuple[str, str], object] = {
    ("Attention", "qk_matmul_output_mode"): 0,
    ("Attention", "softcap"): 0.0,
    ("BatchNormalization", "spatial"): 1,
    ("BatchNormalization", "training_mode"): 0,
    ("Cast", "round_mode"): "up",
    ("CastLike", "round_mode"): "up",
    ("GRU", "layout"): 0,
    ("LSTM", "input_forget"): 0,
    ("LSTM", "layout"): 0,
    ("QuantizeLinear", "precision"): 0,
    ("RNN", "layout"): 0,
    ("Range", "stash_type"): 1,
    ("SpaceToDepth", "mode"): "DCR",
}
"""Other attributes that may be present, with the one value at which ignoring them is right."""
