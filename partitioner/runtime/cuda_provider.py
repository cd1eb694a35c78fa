"""A session's CPU blocks and fallback models on ONNX Runtime's CUDA provider."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING

from partitioner.bundle.format import Block, Plan, all_blocks
from partitioner.engines import packages
from partitioner.engines.onnx_runtime import CPU, CUDA, available_providers
from partitioner.engines.provider import CudaModel
from partitioner.errors import BundleError, DeviceError
from partitioner.kernels.device import Device, device_error, releasing
from partitioner.runtime.host_models import HostModels
from partitioner.schema.backends import ONNX_RUNTIME
from partitioner.system.locks import SafeLock
from partitioner.system.protos import nodes_under

if TYPE_CHECKING:
    import onnx


class CudaProvider:
    """One CUDA provider session for each block, shared by all run contexts.

    The CPU blocks are loaded at once. If the provider does not take them, it raises `DeviceError`.
    """

    def __init__(self, plan: Plan, models: HostModels, device: Device) -> None:
        self._models, self._device, self._tf32 = models, device, plan.settings.tf32
        self._loaded: dict[str, CudaModel] = {}  # by block
        self._streams: list[int] = []
        self._lock = SafeLock()
        self._unavailable = ""  # why the provider takes no block at all
        self.problems: dict[str, str] = {}  # by block: why the provider does not take it
        if CUDA not in available_providers():
            raise DeviceError(f"this ONNX Runtime has no CUDA provider; {self._install_hint()}")
        try:
            with device:
                for block in all_blocks(plan.blocks):
                    if block.backend is ONNX_RUNTIME and self.model(block) is None:
                        raise device_error(self.problems[block.id])
        except BaseException:
            self.close()
            raise

    @property
    def is_in_use(self) -> bool:
        return bool(self._loaded)

    def has(self, block: Block) -> bool:
        return block.id in self._loaded

    def model(self, block: Block) -> CudaModel | None:
        """Return the block's model, or None if the provider refuses it. Needs `with device:`."""
        return self._loaded.get(block.id) or self._lock.run(partial(self._load_once, block))

    def close(self) -> None:
        """Free the sessions and their streams, which are idle once the run contexts are closed."""
        with releasing(self._device):
            while self._loaded:
                self._loaded.popitem()[1].close()
            while self._streams:
                with contextlib.suppress(DeviceError):
                    self._device.destroy_stream(self._streams.pop())

    def _load_once(self, block: Block) -> CudaModel | None:
        is_new = block.id not in self._loaded and block.id not in self.problems
        if is_new and (problem := self._unavailable or self._load(block)):
            self.problems[block.id] = problem
        return self._loaded.get(block.id)

    def _load(self, block: Block) -> str:
        """Load the block on the provider. Return why that failed, or ""."""
        self._streams.append(stream := self._device.create_stream())
        options = {
            "device_id": self._device.info.index,
            "use_tf32": int(self._tf32 and not block.full_precision),
            "user_compute_stream": str(stream),
        }
        try:
            model = self._models.load(block, ((CUDA, options), CPU))
        except BundleError as error:
            self._models.of(block)  # raises if the block is at fault
            return f"ONNX Runtime's CUDA provider cannot load block {block.id}: {error.__cause__}"
        if model.provider != CUDA:
            self._unavailable = f"ONNX Runtime's CUDA provider did not load; {self._install_hint()}"
            return self._unavailable
        self._loaded[block.id] = CudaModel(
            model, stream, returns_constant=_returns_constant(self._models.proto(block))
        )
        return ""

    def _install_hint(self) -> str:
        gpu = self._device.info
        cuda = packages.cuda_for(gpu.driver)
        return f"run `{packages.install_onnx_runtime(cuda, capability=gpu.capability)}`"


def _returns_constant(model: onnx.ModelProto) -> bool:
    """Whether some output depends on no input."""
    variable = {port.name for port in model.graph.input}
    for node in model.graph.node:
        if any(not variable.isdisjoint(inner.input) for inner in nodes_under([node])):
            variable.update(node.output)
    return not variable.issuperset(port.name for port in model.graph.output)
