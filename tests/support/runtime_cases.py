"""The models that the tests of the runtime share, on the simulated GPU and on a real one."""

import contextlib
import warnings

import numpy as np

from tests.support.models import assert_same, model, noise, reference

# Three engines. `a` and `b` stay on the GPU across the CPU blocks, and `u` has two readers.
CHAIN = model("""(float[N, 4] x) => (float[N, 4] y, float[N, 4] w) {
    a = Exp(x)  r = Relu(x)  u = Neg(r)  b = Add(a, u)  s = Sigmoid(b)  v = Neg(s)
    c = Mul(b, v)  y = Add(c, u)  t = Tanh(y)  w = Neg(t)
}""")
# The same pattern with no engine: built with KERNELS, its three GPU blocks are our own kernels.
POOLS = model("""(float[1, 2, 6, 6] x, float[N, 4] boxes, int64[N] rows) => (float[N, 2, 3, 3] y, float[N, 2, 3, 3] w) {
    a = RoiAlign<output_height=4, output_width=4>(x, boxes, rows)  u = Neg(a)
    b = RoiAlign<output_height=5, output_width=5>(u, boxes, rows)
    y = RoiAlign<output_height=3, output_width=3>(b, boxes, rows)  w = Neg(y)
}""")
KERNELS = {"kernels": True, "tensorrt": "rtx"}  # classic TensorRT would take RoiAlign itself
BACKENDS = ["cuda-bindings", "pycuda"]


def run_and_compare(session, rows, seed=0):
    feed = {"x": noise(rows, 4, seed=seed)}
    assert_same(session.run(None, feed), reference(CHAIN, feed))


def chain_feed(rows, seed=0):
    return {"x": noise(rows, 4, seed=seed)}


def pools_feed(rows, seed=0):
    corners = np.random.default_rng([seed, rows]).integers(0, 4, (rows, 2)) / 4
    boxes = np.hstack([corners, corners + 2]).astype(np.float32)
    return {"x": noise(1, 2, 6, 6, seed=seed), "boxes": boxes, "rows": np.zeros(rows, np.int64)}


@contextlib.contextmanager
def recorded_warnings():
    """Yields a list that collects their words."""
    words = []
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: words.append(str(message))
        yield words


def many_blocks(pairs, size):
    """With Neg excluded, an engine and a CPU block for each pair. The engines are all alike."""
    steps = " ".join(f"a{n} = Abs(v{n})  v{n + 1} = Neg(a{n})" for n in range(pairs))
    return model(f"(float[{size}] x) => (v{pairs}) {{ {steps.replace('(v0)', '(x)')} }}")
