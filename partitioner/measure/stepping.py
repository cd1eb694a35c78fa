"""Runs a bundle one block at a time: by its twins, by TensorRT's networks, or on the GPU."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from partitioner.build.rebuild import form_of
from partitioner.build.service import Service
from partitioner.bundle.format import Block
from partitioner.bundle.reader import MODELS, Bundle
from partitioner.engines.cpu import OrtError, OrtModel, Settings
from partitioner.engines.guard import outside
from partitioner.engines.network.graph import Rounding
from partitioner.errors import DeviceError
from partitioner.kernels.device import open_device
from partitioner.model.signature import Feed, Port, Signature
from partitioner.planning.options import Options, libraries
from partitioner.runtime.host_steps import failed
from partitioner.runtime.lanes import Call, GpuLane
from partitioner.runtime.record import Record, Warner
from partitioner.runtime.resources import GpuCode, HostModels

RunBlock = Callable[[Block, Feed], list[Any]]


def out_of_range(block: Block, inputs: Feed) -> str | None:
    """Why a session would run the block's twin on these inputs, if it would."""
    values = {name: block.value_ranges[name] for name in block.shape_inputs}
    return outside(inputs, block.ranges, values)


class Stepper(contextlib.ExitStack):
    """TensorRT and the GPU are opened when first needed, and closed with this."""

    def __init__(self, bundle: Bundle, options: dict[str, Any]) -> None:
        """`options` are those of `InferenceSession`."""
        super().__init__()
        self.bundle, self._device_id = bundle, options.get("device_id", 0)
        self._custom_ops = libraries(options.get("custom_op_libraries", ()))
        self._plugins = libraries(options.get("plugin_libraries", ()))

    def through(self, feed: Feed, run: RunBlock) -> dict[str, Any]:
        """Every tensor between the blocks."""
        values = dict(feed)

        def step(blocks: list[Block]) -> None:
            for block in blocks:
                if block.branches:
                    branch = block.branches[0 if values[block.condition or ""].item() else 1]
                    step(branch.blocks)
                    results = [values[name] for name in branch.outputs]
                else:
                    results = run(block, {name: values[name] for name in block.inputs})
                values.update(zip(block.outputs, results, strict=True))

        step(self.bundle.plan.blocks)
        return values

    def twin(self, block: Block, inputs: Feed, *, optimise: bool = False) -> list[Any]:
        bundle, settings = self.bundle, Settings(self._custom_ops, optimise=optimise)
        try:
            return OrtModel(bundle.model(block), settings, bundle.folder(block)).run(inputs)
        except OrtError as error:
            raise failed(block, error) from error

    def network(self, block: Block, inputs: Feed, *, rounding: Rounding) -> list[Any]:
        """By the twin, where a session would run no engine."""
        if block.engine is None or out_of_range(block, inputs):
            return self.twin(block, inputs)
        request = form_of(self.bundle, block).request
        return self.service.evaluate(request, list(inputs.values()), rounding)

    def gpu(self, block: Block, inputs: Feed) -> list[Any] | None:
        """None if the block's twin ran instead."""
        plan = self.bundle.plan
        ports = (
            [Port(name, plan.tensors[name].type, [], False) for name in side]
            for side in (block.inputs, block.outputs)
        )
        signature = Signature(next(ports), next(ports), [])
        single = msgspec.structs.replace(plan, blocks=[block], signature=signature)
        models, record = HostModels(self.bundle, self._custom_ops, 0), Record("", {}, {})
        with contextlib.closing(
            GpuLane(single, models, Warner(silent=True), self._code, use_graphs=False)
        ) as lane:
            results = lane.run(Call(inputs), record)
        return None if record.detours else [results[name] for name in block.outputs]

    @cached_property
    def no_networks(self) -> str:
        """Why the engines' networks cannot be read here, if they cannot."""
        built = self.bundle.plan.toolchain
        try:
            here = self.service.toolchain
        except DeviceError as error:
            return str(error)
        return "" if str(here) == str(built) else f"{built} built it, and {here} is installed"

    @cached_property
    def service(self) -> Service:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="partitioner-")))
        options = Options(
            tensorrt=self.bundle.plan.toolchain.flavour,
            custom_op_libraries=self._custom_ops,
            plugin_libraries=self._plugins,
            no_cache=True,
        )
        return self.enter_context(Service(options, folder, self.bundle.path / MODELS))

    @cached_property
    def _code(self) -> GpuCode:
        code = GpuCode(self.bundle, open_device(self._device_id), self._plugins, None)
        self.callback(code.close)
        return code
