import contextlib
import json
import random
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partitioner
from bench import node_cases
from partitioner.bundle.reader import Bundle
from partitioner.model.signature import Port, Signature
from partitioner.planning.options import Options
from partitioner.planning.ranges import input_ranges
from partitioner.report.page import render
from partitioner.report.summary import print_plan
from tests.models import model, noise
from tests.random_models import STRATEGIES, check_seed
from tests.simulation import simulated
from tests.test_faults import reseal


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(8))
def test_random_models_equal_onnx_runtime(tmp_path, seed, strategy):
    check_seed(seed, tmp_path, strategy)


def test_a_seeded_slice_of_onnxs_node_cases():
    names = random.Random(0).sample(sorted(node_cases.all_cases()), 40)
    # ONNX Runtime refuses the first once it is folded; the others need shapes on a block's edges.
    names += [
        "test_affine_grid_2d_expanded",
        "test_linear_attention_delta",
        "test_reshape_zero_dim",
    ]
    results = [node_cases.run_case(name) for name in names]
    assert [result for result in results if result[1] == "failed"] == []
    assert {"tensorrt", "cpu"} <= {status for _, status, _ in results}


PIECES = st.sampled_from(
    [
        "1",
        "8",
        "0",
        "x",
        "X",
        ":",
        ",",
        "=",
        "-",
        " ",
        "a",
        "a:",
        "[",
        "]",
        "'",
        ".",
        "9" * 30,
        "²",
        "\0",
    ]
)
TEXTS = st.lists(PIECES, max_size=12).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)


@given(
    st.one_of(
        *(JSON.map(lambda value, key=key: {key: {"a": value}}) for key in ("shapes", "dims")),
        TEXTS.map(lambda text: {"opt_shapes": text}),
    )
)
@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
def test_any_range_is_read_in_order_or_refused_with_our_error(options):
    signature = Signature([Port("a", "tensor(float)", ["a"], True)], [], [])
    with contextlib.suppress(partitioner.OptionError):
        low, typical, high = input_ranges(signature, Options.of(options), [], [])["a"].shapes
        assert 0 <= low[0] <= typical[0] <= high[0]


def places(document):
    for key in list(document) if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places(document[key])


def test_a_mutated_plan_only_ever_raises_our_errors(build):
    """The checksums are made to fit, so that each mutation gets as far as it can."""
    proto = model("""(float[N] x, bool c) => (y) {
        a = Relu(x)  found = NonZero(a)
        y = If(c)<then_branch = t() => (p) { u = Neg(found) p = Abs(u) }, else_branch = e() => (q) { q = Abs(found) }>
    }""")
    bundle, plan = build(proto, kernels=True)
    rng, feed, opened = random.Random(0), {"x": noise(3), "c": True}, 0
    with simulated(bundle), warnings.catch_warnings(action="ignore"):
        for _ in range(600):
            document = plan.to_dict()
            spots = list(places(document))
            holder, key = rng.choice(spots)
            alike = [h[k] for h, k in spots if type(h[k]) is type(holder[key])]
            if rng.random() < 0.2:
                del holder[key]
            else:
                holder[key] = json.loads(
                    json.dumps(
                        rng.choice(alike if rng.random() < 0.7 else [None, -1, "", [], {}, 2**70])
                    )
                )
            (bundle / "plan.json").write_text(json.dumps(document))
            reseal(bundle)
            with contextlib.suppress(partitioner.PartitionerError):
                print_plan(Bundle(bundle).plan, blocks=True)
                render(Bundle(bundle).plan, "")
                with partitioner.InferenceSession(bundle, rng.choice(["cpu", "cuda"])) as session:
                    session.run(None, feed)
                opened += 1
    assert 50 < opened < 550
