"""Making a bundle's engines again."""

import partitioner
from tests.support.bundles import (
    FEED,
    OLD,
    edit_plan,
)
from tests.support.models import check, model


def test_rebuild_remakes_damaged_and_foreign_engines(bundle, cli):
    edit_plan(bundle, lambda plan: plan["toolchain"].update(version="0.1"))
    min(bundle.glob("engines/*")).write_bytes(b"")
    assert "run `partitioner rebuild`" in cli("inspect", bundle).err
    assert cli("rebuild", bundle).status == 0
    check(bundle, OLD, FEED)


def test_rebuild_makes_the_requests_that_build_made(build, tmp_path):
    proto = model("(float[N,4] x) => (y, z) { y = Tanh(x)  n = Neg(y)  z = Abs(n) }")
    bundle, built = build(proto, dims={"N": "1:2:4"}, cache_dir=tmp_path / "cache")
    rebuilt = partitioner.rebuild(bundle, cache_dir=tmp_path / "cache")
    assert [block.engine for block in rebuilt.blocks] == [block.engine for block in built.blocks]
    assert (rebuilt.summary.cache_hits, rebuilt.blocks[0].output_shapes) == (2, [[2, 4]])
