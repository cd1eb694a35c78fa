"""A small CNN, and the forms that ONNX Runtime's quantiser makes of it."""

import onnx
from onnxruntime import quantization

from tests.support.models import model, noise

CNN = model(
    """(float[2, 3, 8, 8] x) => (float[2, 5] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  r = Relu(a)
        b = Conv<pads=[1, 1, 1, 1]>(r, w2)  s = Add(b, r)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(s)
        g = GlobalAveragePool(p)  f = Flatten(g)  y = Gemm<transB=1>(f, w3, b3)
    }""",
    w1=noise(8, 3, 3, 3) / 4,
    b1=noise(8),
    w2=noise(8, 8, 3, 3) / 8,
    w3=noise(5, 8),
    b3=noise(5),
)
FEED = {"x": noise(2, 3, 8, 8)}

_UINT8, _OPERATORS = quantization.QuantType.QUInt8, quantization.QuantFormat.QOperator
_SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}
FORMS = {
    "QDQ": {},
    "QDQ in uint8": {"activation_type": _UINT8, "per_channel": True},
    "symmetric QDQ": _SYMMETRIC,
    "symmetric QDQ in uint8": {"activation_type": _UINT8, **_SYMMETRIC},
    "QOperator": {"quant_format": _OPERATORS, "activation_type": _UINT8, "per_channel": True},
    "dynamic": None,
}


class _OneSample(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([FEED])

    def get_next(self):
        return next(self.feeds, None)


def quantised_cnn(form, folder):
    source, target = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(CNN, source)
    if FORMS[form] is None:
        quantization.quantize_dynamic(source, target, weight_type=_UINT8)
    else:
        quantization.quantize_static(source, target, _OneSample(), **FORMS[form])
    return onnx.load(target)
