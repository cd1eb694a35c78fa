"""What all of a session's lanes share: ONNX Runtime sessions, engines and compiled kernels."""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import threading

from partitioner.bundle.cache import Cache
from partitioner.bundle.format import Block, all_blocks
from partitioner.bundle.reader import Bundle
from partitioner.engines.cpu import CPU, CUDA, OrtError, OrtModel, Settings, available_providers
from partitioner.engines.runner import Engine, EngineFailure, Loader
from partitioner.errors import BundleError, DeviceError
from partitioner.kernels.compiler import Kernels, compile_kernels, fingerprint
from partitioner.kernels.device import Device, releasing
from partitioner.runtime.failures import Failures
from partitioner.runtime.record import Warner

_THREADS_FROM_WORK = (
    100_000  # FLOPs plus bytes; below this, waking threads costs more than it saves
)


class HostModels:
    """The CPU blocks and the twins, each loaded when it is first needed."""

    def __init__(self, bundle: Bundle, custom_ops: tuple[str, ...], threads: int) -> None:
        self._bundle, self._custom_ops, self._threads = bundle, custom_ops, threads
        self._models: dict[str, OrtModel] = {}
        self._lock = threading.Lock()
        self._cuda_index: int | None = None

    @property
    def device(self) -> str:
        return "cpu" if self._cuda_index is None else "onnxruntime-cuda"

    def use_cuda(self, index: int) -> None:
        """Load the CPU blocks on the CUDA provider, or raise and leave them on the CPU."""
        if CUDA not in available_providers():
            raise DeviceError("this ONNX Runtime has no CUDA provider; install onnxruntime-gpu")
        self._cuda_index = index
        for block in all_blocks(self._bundle.plan.blocks):
            if block.device == "cpu" and block.model is not None and self(block).provider != CUDA:
                self._cuda_index = None
                self._models.clear()
                raise DeviceError(
                    "ONNX Runtime's CUDA provider did not load; run `pip install "
                    '"onnxruntime-gpu[cuda,cudnn]"`'
                )

    def __call__(self, block: Block) -> OrtModel:
        with self._lock:
            if block.id not in self._models:
                self._models[block.id] = self._load(block)
            return self._models[block.id]

    def _load(self, block: Block) -> OrtModel:
        bundle, plan = self._bundle, self._bundle.plan
        edges = [plan.tensors[name] for name in (*block.inputs, *block.outputs)]
        # A size at the opt shapes says little about a block whose shapes vary widely.
        growth = max(
            (
                math.prod(high) / max(math.prod(opt), 1)
                for _, opt, high in plan.input_ranges.values()
            ),
            default=1,
        )
        # The model's own size stands for the work of operators that have no count, such as trees.
        work = block.flops + sum(tensor.bytes for tensor in edges)
        small = work * growth + len(bundle.model(block)) < _THREADS_FROM_WORK
        small &= block.device != "cpu" or all(tensor.shape is not None for tensor in edges)
        cuda = self._cuda_index is not None and block.device == "cpu"
        settings = Settings(
            self._custom_ops,
            providers=((CUDA, {"device_id": self._cuda_index}), CPU) if cuda else (CPU,),
            threads=1 if small and "Loop" not in block.ops else self._threads,
            shares_cores=len(plan.blocks) > 1 or bool(plan.blocks[0].branches),
        )
        try:
            model = OrtModel(bundle.model(block), settings, bundle.folder(block))
        except OrtError as error:
            custom = "not a registered function/op" in str(error)
            remedy = (
                "name its library with custom_op_libraries"
                if custom
                else "build the bundle again with this ONNX Runtime"
            )
            raise BundleError(
                f"ONNX Runtime cannot load block {block.id}: {error}; {remedy}"
            ) from error
        if model.outputs != block.outputs:
            raise BundleError(
                f"the model of block {block.id} does not match the plan; build the bundle again"
            )
        return model


class GpuCode:
    """The bundle's engines and kernels, loaded on one GPU.

    An engine that cannot be loaded goes into `failures`, or raises if `strict`.
    """

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        plugins: tuple[str, ...],
        cache: Cache | None,
        *,
        strict: bool = False,
    ) -> None:
        self.device, self._cache = device, cache
        self.loader: Loader | None = None
        self.engines: dict[str, Engine] = {}
        self.kernels: Kernels | None = None
        self._saved: dict[str, tuple[str, bytes]] = {}  # per engine: its cache key, and a checksum
        blocks = list(all_blocks(bundle.plan.blocks))
        self.failures = Failures(blocks, strict)
        try:
            with device:
                self._load_engines(bundle, blocks, plugins)
                if any(block.device == "cuda" for block in blocks):
                    self._load_kernels()
        except BaseException:
            self._release()
            raise

    def save(self) -> None:
        """Keep the kernels that TensorRT-RTX has compiled, so that the next process need not."""
        with self.device:
            for name, engine in self.engines.items():
                key, checksum = self._saved[name]
                if (blob := engine.runtime_cache()) and (
                    now := hashlib.sha256(blob).digest()
                ) != checksum:
                    self._store("runtime", key, blob)
                    self._saved[name] = key, now

    def warn_of_background_errors(self, warn: Warner) -> None:
        """No call fails on an error that one of TensorRT's own threads meets, so say it here."""
        if self.loader is not None and (errors := self.loader.errors.take_background()):
            warn(
                "background",
                f"TensorRT failed in the background, where it compiles faster kernels: "
                f"{errors[0]}; check the results with `partitioner verify`",
            )

    def close(self) -> None:
        """Close its lanes first."""
        try:
            with contextlib.suppress(DeviceError):
                self.save()
        finally:
            self._release()

    def _load_engines(self, bundle: Bundle, blocks: list[Block], plugins: tuple[str, ...]) -> None:
        for name, block in {b.engine: b for b in blocks if b.engine is not None}.items():
            self.loader = self.loader or Loader(bundle.plan.toolchain, self.device, plugins)
            key = self._key(bundle.checksums[name])
            blob = self._cached("runtime", key)
            self._saved[name] = key, hashlib.sha256(blob).digest()
            try:
                self.engines[name] = self.loader.load(bundle.engine(block), blob)
            except EngineFailure as failure:
                self.failures.add(block, failure)

    def _load_kernels(self) -> None:
        key = self._key(fingerprint())
        if not (image := self._cached("kernels", key)):
            self._store("kernels", key, image := compile_kernels(self.device.info.capability))
        self.kernels = Kernels(self.device, image)

    def _release(self) -> None:
        with releasing(self.device):
            while self.engines:
                self.engines.popitem()[1].close()
            if self.loader is not None:
                self.loader.close()
            kernels, self.kernels = self.kernels, None
            if kernels is not None:
                with contextlib.suppress(DeviceError):
                    kernels.close()

    def _key(self, subject: str) -> str:
        info = self.device.info
        return hashlib.sha256(
            f"{subject} {info.name} {info.capability} {info.driver}".encode()
        ).hexdigest()

    def _cached(self, kind: str, key: str) -> bytes:
        payload = io.BytesIO()
        found = self._cache is not None and self._cache.get(kind, key, payload) is not None
        return payload.getvalue() if found else b""

    def _store(self, kind: str, key: str, blob: bytes) -> None:
        if self._cache is not None:
            self._cache.put(kind, key, b"", io.BytesIO(blob))
            self._cache.trim()
