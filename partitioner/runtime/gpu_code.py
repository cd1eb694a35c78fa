"""The engines and compiled kernels that all of a session's run contexts share."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
from collections import Counter
from collections.abc import Iterator

from partitioner.bundle.cache import Cache
from partitioner.bundle.format import Block, Plan, all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.engines.runner import Engine, EngineFailure, Loader
from partitioner.errors import DeviceError
from partitioner.kernels.compiler import Kernels, compile_kernels, fingerprint
from partitioner.kernels.device import DeadContext, Device, releasing
from partitioner.kernels.pool import Pool
from partitioner.runtime.cuda_provider import CudaProvider
from partitioner.runtime.failures import Failures
from partitioner.system.notes import Warner

_MOST_RUNTIME_CACHE = 256 << 20  # bytes for one engine; it grows with each new shape


class GpuCode:
    """The bundle's engines and kernels, loaded on one GPU.

    An engine that cannot be loaded goes into `failures`, or raises if `strict`. Owns `provider`.
    """

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        plugins: tuple[str, ...],
        cache: Cache | None,
        *,
        strict: bool = False,
        provider: CudaProvider | None = None,
    ) -> None:
        self.provider = provider
        self.device, self._cache, self.process = device, cache, os.getpid()
        self.loader: Loader | None = None
        self.engines: dict[str, Engine] = {}
        self.kernels: Kernels | None = None
        self.pool = Pool(device)
        self._saved: dict[str, tuple[str, bytes]] = {}  # per engine: its cache key, and a checksum
        blocks = list(all_blocks(bundle.plan.blocks))
        self.failures = Failures(blocks, strict, provider)
        try:
            with device:
                self._load_engines(bundle, blocks, plugins)
                for backend in dict.fromkeys(block.backend for block in blocks):
                    if prepare := getattr(backend.implementation(), "prepare", None):
                        prepare(self)
        except BaseException:
            self._release()
            raise
        self.in_place = dict(self._updated_in_place(bundle.plan))  # output -> its input
        # The tensors that the GPU reads or writes, and those among them that the host does not.
        self.on_gpu = {n for b in blocks if b.backend.on_gpu for n in (*b.inputs, *b.outputs)}
        on_host = {n for b in blocks if not b.backend.on_gpu for n in (*b.inputs, *b.outputs)}
        self.gpu_only = self.on_gpu - on_host - {n for b in blocks for n in b.shape_inputs}

    @property
    def is_unused(self) -> bool:
        """Whether every block that was to run on the GPU has ended up on the CPU."""
        return self.failures.all_failed and not (self.provider and self.provider.is_in_use)

    def save(self) -> None:
        """Keep the kernels that TensorRT-RTX has compiled, so that the next process need not."""
        with self.device:
            for name, engine in self.engines.items():
                key, checksum = self._saved[name]
                blob = engine.runtime_cache()
                if not blob:
                    continue
                if len(blob) > _MOST_RUNTIME_CACHE:  # the next process starts afresh
                    blob = b""
                if (new_checksum := hashlib.sha256(blob).digest()) != checksum:
                    self._write_cache("runtime", key, blob)
                    self._saved[name] = key, new_checksum

    def warn_of_background_errors(self, warner: Warner) -> None:
        """Warn of errors in TensorRT's background threads, since no call fails on them."""
        if self.loader is not None and (errors := self.loader.errors.take_background()):
            warner.warn(
                "background",
                f"TensorRT failed in the background, where it compiles faster kernels: "
                f"{errors[0]}; check the results with `partitioner verify`",
            )

    def close(self) -> None:
        """Save the compiled kernels, and free everything. Close the run contexts first."""
        try:
            with contextlib.suppress(DeviceError):
                self.save()
        finally:
            self._release()

    def _load_engines(self, bundle: Bundle, blocks: list[Block], plugins: tuple[str, ...]) -> None:
        for name, block in {b.engine: b for b in blocks if b.engine is not None}.items():
            key = self._cache_key(bundle.checksums[name])
            blob = self._read_cache("runtime", key)
            self._saved[name] = key, hashlib.sha256(blob).digest()
            try:
                self.loader = self.loader or Loader(bundle.plan.toolchain, self.device, plugins)
                self.engines[name] = self.loader.load(bundle.engine(block), blob)
            except DeviceError as failure:
                is_survivable = self.failures.keeps_gpu and not isinstance(failure, DeadContext)
                if not (is_survivable or isinstance(failure, EngineFailure)):
                    raise
                self.failures.add(block, failure)

    def _updated_in_place(self, plan: Plan) -> Iterator[tuple[str, str]]:
        """Yield (output, input) where an engine may overwrite an input that nothing else reads."""
        readers = Counter(name for block in plan.blocks for name in block.inputs)
        readers.update(port.name for port in plan.signature.outputs)
        for block in plan.blocks:
            engine = self.engines.get(block.engine or "")
            if engine is not None and len(engine.inputs) == len(block.inputs):
                for index, output in enumerate(block.outputs):
                    source = engine.aliases.get(index)
                    if source is not None and readers[block.inputs[source]] == 1:
                        yield output, block.inputs[source]

    def load_kernels(self) -> None:
        """Load our CUDA kernels, compiling them unless the cache has them."""
        key = self._cache_key(fingerprint())
        if not (image := self._read_cache("kernels", key)):
            self._write_cache("kernels", key, image := compile_kernels(self.device.info.capability))
        self.kernels = Kernels(self.device, image)

    def _release(self) -> None:
        with releasing(self.device):
            self.pool.close()
            if self.provider is not None:
                self.provider.close()
            for engine in self.engines.values():  # each stays listed, in case of an interrupt
                engine.close()
            self.engines.clear()
            if self.loader is not None:
                self.loader.close()
            kernels, self.kernels = self.kernels, None
            if kernels is not None:
                with contextlib.suppress(DeviceError):
                    kernels.close()

    def _cache_key(self, subject: str) -> str:
        info = self.device.info
        text = f"{subject} {info.name} {info.capability} {info.driver}"
        return hashlib.sha256(text.encode()).hexdigest()

    def _read_cache(self, kind: str, key: str) -> bytes:
        payload = io.BytesIO()
        is_hit = self._cache is not None and self._cache.get(kind, key, payload) is not None
        return payload.getvalue() if is_hit else b""

    def _write_cache(self, kind: str, key: str, blob: bytes) -> None:
        if self._cache is not None:
            self._cache.put(kind, key, b"", io.BytesIO(blob))
            self._cache.trim()
