"""Runs a bundle block by block: each by its fallback model, by its network, or on the GPU."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from partitioner.accuracy.variants import seeded
from partitioner.building.pool import BuildPool, Workers
from partitioner.building.rebuild import request_of
from partitioner.bundle.format import Block, Profile
from partitioner.bundle.reader import MODELS, Bundle
from partitioner.engines.choice import options_for_toolchain
from partitioner.engines.network.graph import Rounding
from partitioner.engines.onnx_runtime import OrtConfig, OrtError, OrtModel, threads_for
from partitioner.errors import DeviceError
from partitioner.measure.one_block import part_of, run_on_gpu
from partitioner.options import Options
from partitioner.runtime.call import Call
from partitioner.runtime.gpu_code import GpuCode
from partitioner.runtime.host_models import HostModels, Runnable, feed_error
from partitioner.runtime.record import Record
from partitioner.runtime.run_context import HostRunContext
from partitioner.system.notes import Warner
from partitioner.system.paths import libraries
from partitioner.tensors.ranges import outside
from partitioner.tensors.signature import Feed

RunBlock = Callable[[Block, Feed], list[Any]]


def out_of_range(block: Block, inputs: Feed) -> str | None:
    """Return why the inputs lie outside all of the block's profiles, or None if one holds them."""
    problems = [
        outside(inputs, p.ranges, {name: p.value_ranges[name] for name in block.shape_inputs})
        for p in block.profiles or [Profile(block.ranges, block.value_ranges)]
    ]
    return problems[-1] if all(problems) else None


class BlockRunner(contextlib.ExitStack):
    """Runs a bundle's blocks one at a time. Random operators draw alike in every pass.

    `options` are those of `InferenceSession`, and `code` the engines that one has loaded. TensorRT
    is opened when first needed.
    """

    def __init__(
        self,
        bundle: Bundle,
        options: dict[str, Any],
        code: GpuCode | None = None,
        workers: Workers | None = None,
    ) -> None:
        super().__init__()
        self._code, self._workers = code, workers
        self._in_regions: dict[tuple[str, bool], OrtModel] = {}  # reused on each trip of a pass
        self.bundle = bundle
        self._custom_ops = libraries(options.get("custom_op_libraries", ()))
        self._plugins = libraries(options.get("plugin_libraries", ()))

    def run_plan(self, feed: Feed, run: RunBlock) -> dict[str, Any]:
        """Run the plan with `run` for each block. Return its outputs and its top-level blocks'."""
        plan = self.bundle.plan
        self._in_regions.clear()
        inputs = [port.name for port in plan.signature.block_inputs]
        outputs = [port.name for port in plan.signature.outputs]
        outputs += [name for block in plan.blocks for name in block.outputs]
        whole = part_of(plan, plan.blocks, inputs, outputs)

        def stand_in(block: Block) -> Runnable:
            return SimpleNamespace(run=partial(run, block))

        run_context = HostRunContext(whole, stand_in, Warner(silent=True))
        return run_context.run(Call(feed), Record("", {}, {}))

    def stored_values(self) -> Feed:
        return HostModels(self.bundle, self._custom_ops, 0).stored_values()

    def run_fallback(self, block: Block, inputs: Feed, *, optimise: bool = False) -> list[Any]:
        """Run a block's fallback model on ONNX Runtime."""
        try:
            session = self._in_regions.get((block.id, optimise)) or self._open(block, optimise)
            if all(block.id != outer.id for outer in self.bundle.plan.blocks):
                self._in_regions[block.id, optimise] = session
            return session.run(inputs)
        except OrtError as error:
            raise feed_error(block, error) from error

    def run_network(self, block: Block, inputs: Feed, *, rounding: Rounding) -> list[Any]:
        """Compute a block's network on the CPU, or run its fallback model where a session would."""
        if block.engine is None or out_of_range(block, inputs):
            return self.run_fallback(block, inputs)
        request = request_of(self.bundle, block).request
        return self.pool.evaluate(request, list(inputs.values()), rounding)

    def run_gpu(self, block: Block, inputs: Feed) -> list[Any] | None:
        """Run a block on the GPU. Return None if its fallback model ran instead."""
        assert self._code is not None
        models = HostModels(self.bundle, self._custom_ops, 0).of
        return run_on_gpu(self.bundle.plan, models, self._code, block, inputs)

    @cached_property
    def no_networks(self) -> str:
        """Why the engines' networks cannot be read here, if they cannot."""
        built = self.bundle.plan.toolchain
        try:
            here = self.pool.toolchain
        except DeviceError as error:
            return str(error)
        return "" if str(here) == str(built) else f"{built} built it, and {here} is installed"

    @cached_property
    def pool(self) -> BuildPool:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="partitioner-")))
        options = Options(
            **options_for_toolchain(self.bundle.plan.toolchain),
            custom_op_libraries=self._custom_ops,
            plugin_libraries=self._plugins,
            no_cache=True,
        )
        return self.enter_context(BuildPool(options, folder, self._models, workers=self._workers))

    @cached_property
    def _models(self) -> Path:
        """The folder from which models find their weights. A lean bundle needs a temporary one."""
        if not self.bundle.plan.borrowed:
            return self.bundle.path / MODELS
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="partitioner-")))
        self.bundle.copy_weights(folder)
        return folder / MODELS

    def _open(self, block: Block, optimise: bool) -> OrtModel:
        model = seeded(self.bundle.runnable_model(block))
        config = OrtConfig(self._custom_ops, optimise=optimise, threads=threads_for(model))
        return OrtModel(model, config, self._models)
