"""Advice on options that would give a better plan."""

import pytest

import partitioner
from tests.support.models import model, noise


def test_advice_comes_from_planning_again_and_is_ranked():
    proto = model(
        """(float[512, 512] x) => (y) {
        a = MatMul(x, w)  q, s, z = DynamicQuantizeLinear(a)  i = MatMulInteger(q, wq, z)  c = Cast<to=1>(i)
        both = Mul(s, ws)  b = Mul(c, both)  y = MatMul(b, w)
    }""",
        w=noise(512, 512),
        wq=(noise(512, 512) * 9).astype("int8"),
        ws=noise(),
    )
    plan = partitioner.plan(proto, strategy="fewest")
    assert plan.advice[0].text.startswith("with --dequantize, ")
    gains = [advice.predicted_gain_us for advice in plan.advice]
    assert gains == sorted(gains, reverse=True)
    after = partitioner.plan(proto, strategy="fewest", dequantize=True).summary.predicted_latency_us
    assert gains[0] == pytest.approx(plan.summary.predicted_latency_us - after)
