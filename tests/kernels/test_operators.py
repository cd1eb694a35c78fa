import numpy as np
import pytest

from partitioner import InferenceSession, PartitionerWarning
from partitioner.kernels import operators
from partitioner.kernels.compiler import compile_kernels
from partitioner.measure.generated import detector
from tests.support.kernel_cases import CASES
from tests.support.models import assert_same, check, reference


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 120])
def test_the_kernels_compile(capability):
    image = compile_kernels(capability)
    assert image.startswith(b"\x7fELF")
    assert all(name in image for name in (b"nonzero_write", b"nms_sweep", b"roi_align"))


@pytest.mark.parametrize("name", CASES)
def test_the_source_compiled_for_the_host_equals_onnx_runtime(build, name):
    proto, shapes, feeds = CASES[name]()
    bundle, plan = build(proto, shapes=shapes, kernels=True)
    assert [block.device for block in plan.blocks] == ["cuda"]
    check(bundle, proto, *feeds, tolerance=1e-5)


@pytest.mark.parametrize("backend", ["cuda-bindings", "pycuda"])
def test_a_kernel_between_engines_keeps_the_tensors_on_the_gpu(build, backend):
    case = detector()
    bundle, plan = build(case.model, shapes=case.shapes, kernels=True)
    assert [block.device for block in plan.blocks] == ["tensorrt", "cuda", "tensorrt"]
    assert (plan.summary.transfers, plan.fallbacks) == (3, [])
    check(bundle, case.model, *[case.feed] * 4, backend=backend)


def test_kernels_are_off_by_default_and_respect_exclusions(build):
    proto, shapes, _ = CASES["NonZero bool"]()
    for options in ({}, {"kernels": True, "exclude_op": "NonZero"}):
        assert build(proto, shapes=shapes, **options)[1].blocks[0].device == "cpu"


def test_too_many_boxes_run_the_twin(build, gpu, monkeypatch):
    proto, shapes, feeds = CASES["NMS corners"]()
    bundle, _ = build(proto, shapes=shapes, kernels=True)
    monkeypatch.setattr(operators, "_NMS_MARK_BYTES", 100)
    with (
        InferenceSession(bundle, "cuda") as session,
        pytest.warns(PartitionerWarning, match="70 boxes"),
    ):
        assert_same(session.run(None, feeds[1]), reference(proto, feeds[1]))


@pytest.mark.parametrize("corner", [np.inf, np.nan, 1e8])
def test_a_region_that_onnx_runtime_refuses_gives_nan_and_does_not_hang(build, gpu, corner):
    proto, shapes, feeds = CASES["RoiAlign adaptive"]()
    feeds[1]["regions"][0, 2:] = corner
    with InferenceSession(build(proto, shapes=shapes, kernels=True)[0], "cuda") as session:
        assert (
            np.isnan(session.run(None, feeds[1])[0]).all(axis=(1, 2, 3)).tolist()
            == [True] + [False] * 8
        )
