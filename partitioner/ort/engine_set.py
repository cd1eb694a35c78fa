"""One bundle on the GPU, while ONNX Runtime stands by for the calls that it cannot take."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from partitioner.bundle.format import all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.measure.one_block import BlockRun, run_on_gpu
from partitioner.ort.adapted_session import AdaptedSession
from partitioner.ort.settings import OrtSettings
from partitioner.ort.traffic import ProfileFilter
from partitioner.runtime.host_models import HostModels
from partitioner.system.notes import Warner
from partitioner.system.paths import libraries


class EngineSet(AdaptedSession):
    """A bundle's session on the GPU. It raises on failure, and gives no warnings.

    If a block runs outside its range, the owner must rebuild or warn.
    """

    def __init__(self, bundle: Path, settings: OrtSettings, *, fallback_on_cuda: bool) -> None:
        super().__init__(bundle, settings, device="cuda", fallback_on_cuda=fallback_on_cuda)
        self.holds = ProfileFilter(self.plan).holds

    def run_blocks(self, runs: Sequence[BlockRun]) -> list[list[Any] | None]:
        """Repeat each run of a block by itself. None stands for one that ran its fallback model."""
        assert self._code is not None
        bundle = Bundle(self._path, check_engines=False, check_weights=False)
        models = HostModels(bundle, libraries(self._settings.options.custom_op_libraries), 1).of
        blocks = {block.id: block for block in all_blocks(self.plan.blocks)}
        return [run_on_gpu(self.plan, models, self._code, blocks[r.block], r.inputs) for r in runs]

    def _new_warner(self) -> Warner:
        return Warner(silent=True)
