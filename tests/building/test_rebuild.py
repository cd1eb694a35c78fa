"""Making a bundle's engines again."""

from tests.support.bundles import (
    FEED,
    OLD,
    edit_plan,
)
from tests.support.models import check


def test_rebuild_remakes_damaged_and_foreign_engines(bundle, cli):
    edit_plan(bundle, lambda plan: plan["toolchain"].update(version="0.1"))
    min(bundle.glob("engines/*")).write_bytes(b"")
    assert "run `partitioner rebuild`" in cli("inspect", bundle).err
    assert cli("rebuild", bundle).status == 0
    check(bundle, OLD, FEED)
