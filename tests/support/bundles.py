"""Two models that differ in a weight, and ways to inspect and tamper with their bundles."""

import hashlib
import json
import sys

from partitioner import InferenceSession
from tests.support.models import assert_same, model, noise, reference

TEXT = "(float[N, 80] x) => (float[N, 80] y) { a = MatMul(x, w) u = Neg(a) y = Relu(u) }"
OLD, NEW = (model(TEXT, w=noise(80, 80, seed=seed)) for seed in (0, 1))
FEED = {"x": noise(2, 80)}
OPTIONS = {"strategy": "fewest", "exclude_op": "Neg", "tf32": False}
COMMAND = [
    sys.executable,
    "-m",
    "partitioner",
    "build",
    "new.onnx",
    "-o",
    "b",
    "--strategy=fewest",
    "--exclude-op=Neg",
    "--no-cache",
]


def answer(bundle):
    with InferenceSession(bundle, "cpu") as session:
        return session.run(None, FEED)


def assert_untouched(bundle):
    assert_same(answer(bundle), reference(OLD, FEED))
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["b", "new.onnx"]


def reseal(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file() and path.name != "SHA256SUMS"]
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(bundle)}\n"
        for path in files
    ]
    (bundle / "SHA256SUMS").write_text("".join(lines))


def edit_plan(bundle, change):
    plan = json.loads((bundle / "plan.json").read_text())
    change(plan)
    (bundle / "plan.json").write_text(json.dumps(plan))
    reseal(bundle)
