"""The ONNX Runtime sessions that all of a session's lanes share."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, Protocol

from partitioner.backends import ONNX_RUNTIME
from partitioner.bundle.format import Block, all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.engines.onnx_runtime import (
    CPU,
    CUDA,
    OrtConfig,
    OrtError,
    OrtModel,
    available_providers,
)
from partitioner.errors import BundleError, DeviceError, FeedError
from partitioner.tensors.signature import Feed

_THREADS_FROM_WORK = 100_000  # FLOPs plus bytes; below this, threads cost more than they save


class Runnable(Protocol):
    def run(self, feed: Feed) -> list[Any]: ...


Models = Callable[[Block], Runnable]  # what runs a CPU block, or a GPU block's twin


def feed_error(block: Block, error: OrtError) -> FeedError:
    cause = str(error).rstrip(".")
    return FeedError(f"the model fails on this feed, in block {block.id}: {cause}; check the feed")


class HostModels:
    """The CPU blocks and the twins, each loaded when it is first needed."""

    def __init__(self, bundle: Bundle, custom_ops: tuple[str, ...], threads: int) -> None:
        self._bundle, self._custom_ops, self._threads = bundle, custom_ops, threads
        self._models: dict[str, OrtModel] = {}
        self._lock = threading.Lock()
        self._cuda_index: int | None = None

    @property
    def on_cuda(self) -> bool:
        return self._cuda_index is not None

    def use_cuda(self, index: int) -> None:
        """Load the CPU blocks on the CUDA provider, or raise and leave them on the CPU."""
        if CUDA not in available_providers():
            raise DeviceError("this ONNX Runtime has no CUDA provider; install onnxruntime-gpu")
        self._cuda_index = index
        for block in all_blocks(self._bundle.plan.blocks):
            if block.backend is ONNX_RUNTIME and self.of(block).provider != CUDA:
                self._cuda_index = None
                self._models.clear()
                raise DeviceError(
                    "ONNX Runtime's CUDA provider did not load; run `pip install "
                    '"onnxruntime-gpu[cuda,cudnn]"`'
                )

    def of(self, block: Block) -> OrtModel:
        with self._lock:
            if block.id not in self._models:
                self._models[block.id] = self._load(block)
            return self._models[block.id]

    def _load(self, block: Block) -> OrtModel:
        bundle, plan = self._bundle, self._bundle.plan
        edges = [plan.tensors[name] for name in (*block.inputs, *block.outputs)]
        # A size at the opt shapes says little about a block whose shapes vary widely.
        ranges = plan.input_ranges.values()
        growth = max((math.prod(own.max) / max(math.prod(own.opt), 1) for own in ranges), default=1)
        # The model's own size stands for the work of operators that have no count, such as trees.
        work = block.flops + sum(tensor.bytes for tensor in edges)
        small = work * growth + len(bundle.model(block)) < _THREADS_FROM_WORK
        small &= block.backend.on_gpu or all(tensor.shape is not None for tensor in edges)
        cuda = self.on_cuda and not block.backend.on_gpu
        config = OrtConfig(
            self._custom_ops,
            providers=((CUDA, {"device_id": self._cuda_index}), CPU) if cuda else (CPU,),
            threads=1 if small and "Loop" not in block.ops else self._threads,
            shares_cores=len(plan.blocks) > 1 or bool(plan.blocks[0].branches),
        )
        try:
            model = OrtModel(bundle.model(block), config, bundle.folder(block))
        except OrtError as error:
            remedy = "build the bundle again with this ONNX Runtime"
            if "not a registered function/op" in str(error):
                remedy = "name its library with custom_op_libraries"
            problem = f"ONNX Runtime cannot load block {block.id}: {error}"
            raise BundleError(f"{problem}; {remedy}") from error
        if model.outputs != block.outputs:
            raise BundleError(
                f"the model of block {block.id} does not match the plan; build the bundle again"
            )
        return model
