"""The plan: the contents of `plan.json`. Fields may be added; none may change its meaning."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from partitioner.engines.flavour import Toolchain
from partitioner.engines.request import BuilderConfig
from partitioner.engines.request import Profile as Profile
from partitioner.schema.backends import BY_DEVICE, HOST_IF, HOST_LOOP, Backend
from partitioner.schema.loops import Loop
from partitioner.tensors.metadata import ModelMetadata
from partitioner.tensors.ranges import Axis, Range
from partitioner.tensors.signature import Signature

FORMAT = 3  # the version that is written, and the newest that can be read

Checked = Literal["gpu", "network", "none"]


class Branch(msgspec.Struct):
    blocks: list[Block]
    outputs: list[str]  # of an If, one per output of the block


class Block(msgspec.Struct, kw_only=True):
    id: str
    device: str
    nodes: list[str]
    inputs: list[str]
    outputs: list[str]
    engine: str | None = None
    model: str | None = None  # a CPU block's ONNX model, a GPU block's fallback model, or a loop
    guarded_model: str | None = None  # the fallback model with guards, if the engine has them
    guarded_nodes: list[str] = []
    plugins: list[str] = []  # its operators that only TensorRT runs, so that it cannot fall back
    full_precision: bool = False  # the engine uses no TF32, whatever the settings say
    ranges: dict[str, Range] = {}
    value_ranges: dict[str, Range] = {}
    # An engine's profiles in order, if it has several. `ranges` and `value_ranges` span them all.
    profiles: list[Profile] = []
    equal_axes: list[list[Axis]] = []  # the engine refuses a call in which those of a list differ
    range_basis: dict[str, Literal["proven", "sampled"]] = {}
    output_shapes: list[list[int | None]] = []  # of an engine, at the opt shapes, where certain
    shape_inputs: list[str] = []  # the engine reads their values on the host
    capturable: bool = False
    ops: list[str] = []  # one per node
    copied_nodes: list[str] = []  # repeated here, and listed in the `nodes` of another block
    float32_nodes: dict[str, str] = {}  # under fp16 or bf16: why each was not converted
    flops: int = 0
    kernel: dict[str, Any] | None = None
    condition: str | None = None
    branches: list[Branch] = []  # that the host runs: an If's then and else, or a loop's body
    loop: Loop[str] | None = None
    checked: Checked | None = None  # of an engine: what its numbers were compared on
    check_note: str = ""  # on which inputs, or why on none
    engine_bytes: int | None = None
    engine_xxh128: str | None = None  # a session checks this, which is quicker than SHA-256
    weight_bytes: int | None = None  # of the files that its model refers to, which others may share

    @property
    def backend(self) -> Backend:
        if self.branches:
            return HOST_IF if self.loop is None else HOST_LOOP
        return BY_DEVICE[self.device]

    @property
    def has_guards(self) -> bool:
        """Whether the block may report bad data, by an engine's guards or a kernel's checks."""
        return self.guarded_model is not None or self.backend.checks_data

    @property
    def source(self) -> str | None:
        """The path of the model that its engine is built from."""
        return self.guarded_model or self.model

    @property
    def control_inputs(self) -> list[str]:
        """The inputs that the host reads in order to run it."""
        if self.loop is not None:
            return self.loop.control_inputs
        return self.shape_inputs if self.condition is None else [self.condition]

    @property
    def frequencies(self) -> list[float]:
        """How often each branch runs per call. Both branches of an If count once."""
        return [1, 1] if self.loop is None else [self.loop.trips]

    @property
    def regions(self) -> list[tuple[list[Block], list[str]]]:
        return [(branch.blocks, branch.outputs) for branch in self.branches]


class Fallback(msgspec.Struct):
    node: str
    op: str
    reason: str
    detail: str


class EdgeTensor(msgspec.Struct):
    type: str
    shape: list[int] | None  # at the opt shapes
    bytes: int


class Advice(msgspec.Struct):
    text: str
    engines: int
    predicted_gain_us: float


class BorrowedWeight(msgspec.Struct, frozen=True):
    """Where a lean bundle finds a weight that it does not hold."""

    file: str  # of the source model; a relative path starts from the bundle
    offset: int
    length: int
    padding: int = 0  # zero bytes that follow, as at the end of a tied table

    @property
    def size(self) -> int:
        return self.length + self.padding


class Summary(msgspec.Struct, kw_only=True):
    engines: int
    engine_lower_bound: int
    gpu_flop_share: float
    transfer_bytes: int  # between the host and the GPU, per call at the opt shapes
    cache_hits: int
    transfers: int
    boundary_bytes: int  # passed from one block to another
    predicted_latency_us: float
    predicted_cpu_latency_us: float
    predicted_gains_us: dict[str, float] = {}  # by flag: "--tf32" and "--precision fp16"
    offloaded_time_share: float | None = None  # of the nodes' time on the CPU alone
    cpu_measured: bool = False  # whether that time rests on a measurement
    engine_bytes: int | None = None  # of the engines' files; None in a dry run, as are those below
    weight_bytes: int | None = None  # of those that the bundle holds
    model_bytes: int | None = None  # without their weights
    repeated_bytes: int | None = None  # of weights in an engine, that another holds as well
    original_bytes: int | None = None  # of the weights that only the original model needs


class Settings(BuilderConfig, frozen=True):
    strategy: str
    precision: str
    dequantize: bool
    device_profile: str
    narrow_float64: bool = False
    # For each product in int8: the largest magnitude of its activations.
    calibration: dict[str, float] = msgspec.field(default_factory=dict)


class Plan(msgspec.Struct, kw_only=True):
    """Where each node of a model runs, and why. Blocks are in an order in which they can run."""

    format: int
    producer: str
    source: str | None = None  # the model's digest, external weights included, if it was recorded
    source_xxh128: str | None = None  # of the same bytes, by which a session knows them sooner
    blocks: list[Block]
    fallbacks: list[Fallback]
    summary: Summary
    signature: Signature
    metadata: ModelMetadata = msgspec.field(default_factory=ModelMetadata)
    input_ranges: dict[str, Range]
    profiles: list[dict[str, Range]] = []  # if several were given; `input_ranges` spans them all
    tensors: dict[str, EdgeTensor]  # every one on the edge of a block
    origins: dict[str, str]  # the user's node behind each inlined or lowered one
    lower_bound_path: list[str]
    settings: Settings
    toolchain: Toolchain
    advice: list[Advice] = []
    notes: list[str] = []
    engine_notes: list[str] = []  # those of the notes that `rebuild` drops with the old engines
    original: str | None = None  # the uncut model, for a call that replaces a constant
    defaults: str | None = None  # a model that returns the stored values of the fed initializers
    weight_names: list[str] | None = None  # of the user's model; None if they were not recorded
    borrowed: dict[str, BorrowedWeight] = {}  # by the path that each would have in the bundle

    @property
    def models(self) -> list[str]:
        """The paths of all its ONNX models."""
        of_blocks = (path for b in all_blocks(self.blocks) for path in (b.model, b.guarded_model))
        paths = [*of_blocks, self.original, self.defaults]
        return [path for path in dict.fromkeys(paths) if path is not None]

    @property
    def has_gpu_blocks(self) -> bool:
        return any(block.backend.on_gpu for block in all_blocks(self.blocks))

    @property
    def original_block(self) -> Block:
        """The uncut model as a CPU block."""
        inputs = [port.name for port in (*self.signature.inputs, *self.signature.overridable)]
        outputs = list(dict.fromkeys(port.name for port in self.signature.outputs))
        return _cpu_block("original", inputs, outputs, self.original)

    @property
    def defaults_block(self) -> Block:
        """The model of the stored values as a CPU block."""
        return _cpu_block("defaults", [], [port.name for port in self.signature.fed], self.defaults)

    def config_of(self, block: Block) -> Settings:
        """Return the builder's settings for this block's engine."""
        return self.settings.without_tf32() if block.full_precision else self.settings

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=1).decode()

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


def _cpu_block(name: str, inputs: list[str], outputs: list[str], model: str | None) -> Block:
    return Block(id=name, device="cpu", nodes=[], inputs=inputs, outputs=outputs, model=model)


def all_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks, each followed by those in its branches."""
    for block in blocks:
        yield block
        for branch in block.branches:
            yield from all_blocks(branch.blocks)
