"""The ONNX Runtime sessions that all of a session's run contexts share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from partitioner.bundle.format import Block, all_blocks
from partitioner.bundle.reader import PLAN, Bundle
from partitioner.engines.onnx_runtime import (
    CPU,
    OrtConfig,
    OrtError,
    OrtModel,
    ProviderChain,
    threads_for,
)
from partitioner.errors import BundleError, FeedError, PartitionerError
from partitioner.runtime.draws import SeededModel, is_seeded, with_distinct_seeds
from partitioner.runtime.threads import threaded_blocks
from partitioner.system.locks import SafeLock
from partitioner.system.protos import parse_model
from partitioner.tensors.signature import Feed

if TYPE_CHECKING:
    import onnx


class Runnable(Protocol):
    def run(self, feed: Feed) -> list[Any]: ...


Models = Callable[[Block], Runnable]  # what runs a CPU block, or a GPU block's fallback model


def feed_error(block: Block, error: OrtError) -> FeedError:
    cause = str(error).rstrip(".")
    return FeedError(
        f"the model fails on this feed, in block {block.id}: {cause}", remedy="check the feed"
    )


class NoFallback(PartitionerError):
    """A block cannot run on the GPU, and has a plugin or a session that rules out the CPU."""


def no_fallback(block: Block, why: str = "") -> NoFallback:
    cause, remedy = "session.disable_cpu_ep_fallback is set", "allow the CPU"
    if block.plugins:
        cause = f"only TensorRT runs {', '.join(block.plugins)}"
        remedy = "name custom_op_libraries that have it"
    return NoFallback(
        f"block {block.id} cannot run on the GPU{why and f': {why}'}; it has no fallback, since "
        f"{cause}; use a GPU and inputs that suit the engine, or {remedy}"
    )


class HostModels:
    """The CPU blocks and the fallback models on the CPU, each loaded when it is first needed."""

    def __init__(
        self, bundle: Bundle, custom_ops: tuple[str, ...], threads: int, may_use_cpu: bool = True
    ) -> None:
        self._may_use_cpu = may_use_cpu
        self._bundle, self._custom_ops, self._threads = bundle, custom_ops, threads
        self._models: dict[str, OrtModel | SeededModel] = {}
        self._original_drew_first: bool | None = None  # None until the first random draw
        self._lock, self._blocks = SafeLock(), list(all_blocks(bundle.plan.blocks))
        self._threaded = threaded_blocks(bundle)
        self._original = bundle.plan.original_block  # it loads late on any device
        bundle.hold_weights([self._original])

    def hold_weights(self, *, of_cpu_blocks: bool) -> None:
        """Keep the weights of fallback models (and CPU blocks), which may outlast the folder."""
        self._bundle.hold_weights(b for b in self._blocks if b.backend.on_gpu or of_cpu_blocks)

    def stored_values(self) -> Feed:
        """Return the values of the fed initializers, as copies that outlast the folder."""
        if (block := self._bundle.plan.defaults_block).model is None:
            return {}
        config = OrtConfig(optimise=False, threads=1)
        model = self._open(block, self._bundle.model(block), config)
        return dict(zip(block.outputs, map(np.array, model.run({})), strict=True))

    def of(self, block: Block) -> OrtModel | SeededModel:
        """Return the block's shared session, loading it on first use."""
        return self._models.get(block.id) or self._lock.run(partial(self._load_once, block))

    def proto(self, block: Block) -> onnx.ModelProto:
        return parse_model(self._bundle.model(block))

    def load(self, block: Block, providers: ProviderChain = (CPU,)) -> OrtModel:
        """Return a new ONNX Runtime session for the block."""
        bundle, plan = self._bundle, self._bundle.plan
        data = bundle.runnable_model(block)
        config = OrtConfig(
            self._custom_ops,
            providers=providers,
            threads=threads_for(data, self._threads) if block.id in self._threaded else 1,
            shares_cores=len(plan.blocks) > 1 or bool(plan.blocks[0].branches),
        )
        return self._open(block, data, config)

    def _load_once(self, block: Block) -> OrtModel | SeededModel:
        if block.backend.on_gpu and not self._may_use_cpu:
            raise no_fallback(block)
        if block.id not in self._models:
            self._models[block.id] = self._load_shared(block)
        return self._models[block.id]

    def _load_shared(self, block: Block) -> OrtModel | SeededModel:
        is_original = block == self._original
        load = partial(self._load_original if is_original else self.load, block)
        if not is_seeded(self._bundle.runnable_model(block)):
            return load()
        self._bundle.hold_weights([block])  # a warm-up loads it again
        return SeededModel(load, partial(self._check_draw_source, is_original=is_original))

    def _check_draw_source(self, *, is_original: bool) -> None:
        """Raise if the blocks and the original model both draw: one would repeat the other."""
        if self._original_drew_first is None:
            self._original_drew_first = is_original
        if self._original_drew_first != is_original:
            signature = self._bundle.plan.signature
            raise FeedError(
                "the model has a seeded random operator, so either all the calls of a session "
                "feed a built-in initializer, or none does; "
                + signature.remedy(signature.constants[0].name)
            )

    def _load_original(self, block: Block) -> OrtModel:
        data = self._bundle.model(block)
        config = OrtConfig(self._custom_ops, threads=threads_for(data, self._threads))
        return self._open(block, data, config)

    def _open(self, block: Block, data: bytes, config: OrtConfig) -> OrtModel:
        data = with_distinct_seeds(data, self._bundle.checksums[PLAN] + block.id)
        try:
            model = self._with_checked_weights(block, data, config)
        except OrtError as error:
            if block.plugins and error.is_unknown_operator:
                raise no_fallback(block) from error
            remedy = "build the bundle again with this ONNX Runtime"
            if error.is_unknown_operator:
                remedy = "name its library with custom_op_libraries"
            problem = f"ONNX Runtime cannot load block {block.id}: {error}"
            raise BundleError(f"{problem}; {remedy}") from error
        if model.outputs != (block.loop.constants if block.loop else block.outputs):
            raise BundleError(
                f"the model of block {block.id} does not match the plan; build the bundle again"
            )
        return model

    def _with_checked_weights(self, block: Block, data: bytes, config: OrtConfig) -> OrtModel:
        """Let ONNX Runtime map the weights from the folder. Failing that, it copies ours."""
        bundle = self._bundle
        if not bundle.borrows(block):
            with contextlib.suppress(BundleError), ThreadPoolExecutor(1) as thread:
                checking = thread.submit(bundle.check_weights, block)
                try:
                    return OrtModel(data, config, bundle.folder(block))
                finally:
                    checking.result()  # a missing or damaged file takes precedence
        return OrtModel(data, config, bundle.read_weights(block))
