"""The options of `plan`, `build` and `rebuild`.

Each is declared once, as a field. Its flag, its keyword, its checks and its part in the cache key
all follow from the declaration.
"""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from partitioner.errors import OptionError
from partitioner.system.paths import PathLike, listed

RANGE_FORM = "NAME=MIN:OPT:MAX"
HALF_PRECISIONS = {"fp16": "fp16", "bf16": "bf16", "int8+fp16": "fp16"}  # the 16-bit part of each

# The headings of `--help`, in order.
HEADINGS = (
    COMMON := "Common options",
    TRTEXEC := "Ranges, in trtexec's syntax",
    PLACEMENT := "Placement",
    ACCURACY := "Accuracy",
    BUILDER := "TensorRT's builder",
    OTHER := "Other options",
)

_MIB_PER_UNIT = {"": 1, "b": 2**-20, "k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_MAX_WORKSPACE = 2**20  # MiB, which is more than any GPU has
_LEVELS = ("0", "1", "2", "3", "4", "5")
_COMPATIBILITIES = ("none", "ampere+", "sameComputeCapability")


@dataclasses.dataclass(frozen=True)
class Declaration:
    """How an option is given on the command line, checked and cached."""

    default: Any  # () lets the flag be repeated, and the keyword be one value or a list
    flags: str  # the first is also a keyword, as in `exclude_op="Neg"`
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    number: type | None = None  # int or float, above 0; for any other range, use `read`
    read: Callable[[Any], Any] | None = None  # checks a value, and returns its canonical form
    is_switch: bool = False  # though its default is None
    is_file: bool = False  # the cache key holds the file's contents
    in_key: bool = True  # False if it cannot change the bundle
    in_rebuild: bool = False
    heading: str = OTHER  # in `--help`


def _option(default: Any, flags: str, help: str, metavar: str | None = None, **extra: Any) -> Any:
    declaration = Declaration(default, flags, help, metavar, **extra)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


_common = partial(_option, heading=COMMON)
_placement = partial(_option, heading=PLACEMENT)
_accuracy = partial(_option, heading=ACCURACY)


def _trtexec_shapes(bound: str) -> Any:
    help = f"The {bound} shapes, in trtexec's syntax. A name recurs for each further profile."
    return _option(None, f"--{bound}-shapes --{bound}Shapes", help, "a:1x3,b:1x8", heading=TRTEXEC)


def _process_option(*declaration: Any, **extra: Any) -> Any:
    """Declare an option that changes how a build runs, but not the bundle that it makes."""
    return _option(*declaration, in_key=False, in_rebuild=True, **extra)


def _builder_setting(*declaration: Any, **extra: Any) -> Any:
    """Declare a builder setting. None keeps TensorRT's default, or in a rebuild the bundle's."""
    return _option(None, *declaration, in_rebuild=True, heading=BUILDER, **extra)


def _parse_size(size: Any) -> float:
    """Parse a size into MiB, as trtexec does. Any count of bytes is exact as such a float."""
    form = r"(?:workspace:)?(\d*\.?\d+(?:e[-+]?\d+)?) ?(b|(?:[kmgt](?:i?b)?)?)"
    match = re.fullmatch(form, str(size).lower())
    amount = float(match[1]) * _MIB_PER_UNIT[match[2][:1]] if match else 0
    if not match or amount < _MIB_PER_UNIT["b"]:
        raise OptionError(f"workspace is {size!r}; give a size above 0, such as 512M, 2G or 4096B")
    if amount > _MAX_WORKSPACE and not match[2]:
        raise OptionError(f"workspace is {size!r}, which counts MiB; for bytes, give '{size}B'")
    return min(amount, float(_MAX_WORKSPACE))


def _parse_level(level: Any) -> int:
    if str(level) not in _LEVELS:
        raise OptionError(f"optimization_level is {level!r}; give a whole number from 0 to 5")
    return int(level)


def _parse_count(count: Any) -> int:
    if not str(count).isdecimal():
        raise OptionError(f"max_cpu_nodes is {count!r}; give a whole number, 0 or more")
    return int(count)


def _parse_sparsity(mode: Any) -> bool:
    if (text := str(mode).lower()) not in ("enable", "true", "1", "disable", "false", "0"):
        why = ", which would change the weights" if text == "force" else ""
        raise OptionError(f"sparsity is {mode!r}{why}; choose from enable, disable")
    return text in ("enable", "true", "1")


def _parse_compatibility(level: Any) -> str:
    text = re.sub(r"[-_]", "", str(level).lower()).replace("plus", "+")
    for known in _COMPATIBILITIES:
        if text == known.lower():
            return known
    choices = ", ".join(_COMPATIBILITIES)
    raise OptionError(f"hardware_compatibility is {level!r}; choose from {choices}")


@dataclasses.dataclass(frozen=True)
class Options:
    """Parsed options. Those that `BuilderConfig` also has go into every request, and the plan."""

    shapes: Mapping[str, Any] | Sequence[Mapping[str, Any]] | PathLike | None = _common(
        None, "--shape", "An input's range, as in ids=1x1:2x16:8x256.", RANGE_FORM, is_file=True
    )
    min_shapes: str | None = _trtexec_shapes("min")
    opt_shapes: str | None = _trtexec_shapes("opt")
    max_shapes: str | None = _trtexec_shapes("max")
    dims: Mapping[str, Any] | None = _common(
        None, "--dim", "A named dimension's range, as in batch=1:2:8.", RANGE_FORM
    )
    samples: Sequence[Mapping[str, Any] | PathLike] = _common(
        (), "--sample", "Real inputs, for checks and sizes set by data.", "FEED", is_file=True
    )
    strategy: str = _common(
        "auto",
        "--strategy",
        "auto minimises predicted latency; fewest offloads all that it can.",
        choices=("auto", "fewest", "paddle", "mxnet"),
    )
    min_block_size: int = _placement(
        1, "--min-block-size", "Engines of fewer nodes go to the CPU.", "N", number=int
    )
    max_cpu_nodes: int | None = _placement(
        None,
        "--max-cpu-nodes",
        "Fail, with status 1, if more nodes than this are on the CPU.",
        "N",
        read=_parse_count,
        in_key=False,
    )
    exclude_ops: Sequence[str] = _placement(
        (), "--exclude-op", "Keep an operator on the CPU.", "OP"
    )
    exclude_nodes: Sequence[str] = _placement(
        (), "--exclude-node", "Keep nodes on the CPU.", "GLOB"
    )
    exclude_tensors: Sequence[str] = _placement(
        (), "--exclude-tensor", "Keep a tensor's producer on the CPU.", "TENSOR"
    )
    cut_at: Sequence[str] = _placement((), "--cut-at", "No block spans this tensor.", "TENSOR")
    input_only_ops: Sequence[str] = _placement(
        (), "--input-only-op", "This operator may only begin an engine.", "OP"
    )
    fed_initializers: Sequence[str] = _placement(
        (), "--fed-initializer", "Let engines take these initializers from the feed.", "GLOB"
    )
    precision: str = _common(
        "fp32",
        "--precision",
        "fp16 and bf16 rewrite engines to 16 bits; int8 calibrates on the samples.",
        choices=("fp32", "fp16", "bf16", "int8", "int8+fp16"),
    )
    float32_nodes: Sequence[str] = _accuracy(
        (), "--float32-node", "Keep nodes in float32 under any precision.", "GLOB"
    )
    dequantize: bool = _accuracy(
        False, "--dequantize", "Do not round the activations of a quantised model."
    )
    narrow_float64: bool = _accuracy(False, "--narrow-float64", "Compute float64 nodes in float32.")
    kernels: bool = _placement(
        False,
        "--kernels",
        "Use our CUDA kernels for NonZero, NonMaxSuppression, RoiAlign and reducing scatters.",
    )
    tensorrt: str = _option(
        "auto",
        "--tensorrt",
        "Which TensorRT builds the engines.",
        choices=("auto", "classic", "rtx"),
        in_rebuild=True,
        heading=BUILDER,
    )
    target: str | None = _builder_setting(
        "--target", "The GPU to build for, as in sm75 or t4; or portable, or auto.", "GPU", read=str
    )
    workspace: float | str | None = _builder_setting(
        "--workspace --mem-pool-size --memPoolSize",
        "The most scratch memory for a layer: MiB, or with a unit B, K, M or G.",
        "SIZE",
        read=_parse_size,
    )
    optimization_level: int | None = _builder_setting(
        "--optimization-level --builder-optimization-level --builderOptimizationLevel",
        "How long the builder searches.  [default: 3]",
        "0..5",
        read=_parse_level,
    )
    sparsity: bool | str | None = _builder_setting(
        "--sparsity",
        "Use sparse kernels for weights that are 2:4 sparse.",
        "[enable|disable]",
        read=_parse_sparsity,
    )
    weight_streaming: bool | None = _builder_setting(
        "--weight-streaming/--no-weight-streaming --allow-weight-streaming --allowWeightStreaming",
        "Keep on the host the weights that do not fit the GPU.",
        is_switch=True,
    )
    hardware_compatibility: str | None = _builder_setting(
        "--hardware-compatibility --hardware-compatibility-level --hardwareCompatibilityLevel",
        "The other GPUs on which classic TensorRT's engines run.",
        f"[{'|'.join(_COMPATIBILITIES)}]",
        read=_parse_compatibility,
    )
    tf32: bool = _common(
        False, "--tf32/--no-tf32", "Let float32 products round their operands to 10 bits."
    )
    device_profile: PathLike | None = _placement(
        None,
        "--device-profile",
        "The figures that predict latency, or a GPU such as a100.",
        "FILE",
        is_file=True,
    )
    custom_op_libraries: Sequence[PathLike] = _option(
        (), "--custom-op-library", "Custom operators for ONNX Runtime.", "FILE", is_file=True
    )
    plugin_libraries: Sequence[PathLike] = _option(
        (), "--plugin-library", "Classic TensorRT's plugins.", "FILE", is_file=True, in_rebuild=True
    )
    cache_dir: PathLike | None = _process_option(
        None, "--cache-dir", "The cache of engines and bundles.", "DIR"
    )
    no_cache: bool = _process_option(False, "--no-cache", "Neither read nor write the cache.")
    jobs: int | None = _process_option(
        None, "--jobs -j", "Builds at once.  [default: one per core, up to 8]", "N", number=int
    )
    build_timeout: float = _process_option(
        1800, "--build-timeout", "The limit for one engine or sample.", "SECONDS", number=float
    )
    no_check: bool = _accuracy(
        False,
        "--no-check",
        "Do not compare the engines with their fallback models.",
        in_rebuild=True,
    )
    lean: bool = _option(
        False, "--lean", "Refer to the model's weights, and do not copy them.", in_key=False
    )
    time_plans: bool = _placement(
        False,
        "--time-plans",
        "Build the few best plans, and keep the fastest on this GPU.",
        in_key=False,
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """Parse the keywords of `plan`, `build` or `rebuild`. None stands for the default."""
        values: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if (name := KEYWORDS.get(keyword)) is None:
                hint = f"choose from {', '.join(DECLARED)}"
                if close := difflib.get_close_matches(keyword, DECLARED, 1):
                    hint = f"did you mean {close[0]!r}?"
                raise OptionError(f"there is no option {keyword!r}; {hint}")
            if name in values:
                raise OptionError(
                    f"the option {name!r} is given twice, once as {keyword!r}; keep one"
                )
            if value is not None:
                values[name] = _coerce(name, value)
        return cls(**values)

    @property
    def calibrates(self) -> bool:
        """Whether products are quantised to int8, with ranges from the samples."""
        return self.precision.startswith("int8")

    def __post_init__(self) -> None:
        for name, declared in DECLARED.items():
            value = getattr(self, name)
            if declared.read is not None and value is not None:
                object.__setattr__(self, name, declared.read(value))
            if declared.choices and value not in declared.choices:
                raise OptionError(f"{name} is {value!r}; choose from {', '.join(declared.choices)}")
            if declared.number is None or value is None:
                continue
            if not (isinstance(value, (int, declared.number)) and cast(float, value) > 0):
                raise OptionError(f"{name} is {value!r}; give a number above 0")
        if self.calibrates and not self.samples:
            raise OptionError("--precision int8 calibrates on real inputs; give some with --sample")
        if self.calibrates and self.dequantize:
            raise OptionError(
                "--dequantize removes the rounding that --precision int8 adds; keep one of them"
            )
        if self.time_plans and self.strategy != "auto":
            raise OptionError(
                f"--time-plans chooses among the plans of auto, not of {self.strategy}; keep one"
            )
        if not isinstance(self.dims, Mapping | None):
            raise OptionError(
                f"dims is {self.dims!r}; give {{name: (min, opt, max)}}, or for several profiles "
                "give a list as shapes"
            )


def _coerce(name: str, value: Any) -> Any:
    """Convert a value to the option's type. NumPy's numbers, and 0 or 1 for a switch, pass."""
    declared = DECLARED[name]
    if declared.read is not None:
        return value
    if declared.is_switch or isinstance(declared.default, bool):
        if str(value).lower() in ("0", "false", "no", "off") and value:
            raise OptionError(f"{name} is the text {value!r}, which counts as true; give False")
        return bool(value)
    if declared.number is not None and isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    repeats = declared.default == ()
    items = listed(name, value) if repeats else (value,)
    is_text = not (declared.is_file or declared.choices or declared.metavar in (RANGE_FORM, "DIR"))
    if is_text and declared.number is None and not all(isinstance(item, str) for item in items):
        raise OptionError(f"{name} is {value!r}; give text, as for {declared.flags.split()[0]}")
    return items if repeats else value


DECLARED: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Options)
}
KEYWORDS = {
    keyword: name
    for name, declared in DECLARED.items()
    for keyword in (name, declared.flags.replace("/", " ").split()[0][2:].replace("-", "_"))
}
