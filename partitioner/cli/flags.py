"""The flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from partitioner.errors import OptionError
from partitioner.planning.options import CHOICES

F = TypeVar("F", bound=Callable[..., Any])

_RANGE = "NAME=MIN:OPT:MAX"


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _many(flag: str, name: str, metavar: str, words: str) -> Callable[[F], F]:
    return click.option(flag, name, metavar=metavar, multiple=True, help=f"{words} Repeatable.")


def _one_of(name: str, words: str) -> Callable[[F], F]:
    return click.option(
        f"--{name}",
        type=click.Choice(CHOICES[name]),
        default=CHOICES[name][0],
        show_default=True,
        help=words,
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
feed = click.option(
    "--input",
    "-i",
    "feed",
    required=True,
    metavar="FEED",
    help="Inputs: .npz, .npy, JSON or an ONNX test-data folder.",
)
cache_dir = click.option("--cache-dir", metavar="DIR", help="The cache of engines and verdicts.")
_custom_ops = _many(
    "--custom-op-library", "custom_op_libraries", "FILE", "Custom operators for ONNX Runtime."
)
_plugins = _many("--plugin-library", "plugin_libraries", "FILE", "Plugins for classic TensorRT.")

builder = _together(
    _one_of("tensorrt", "Which TensorRT builds the engines."),
    _plugins,
    cache_dir,
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    click.option(
        "--jobs",
        "-j",
        type=int,
        metavar="N",
        help="Builds at once.  [default: one per core, up to 8]",
    ),
    click.option(
        "--build-timeout",
        type=float,
        metavar="SECONDS",
        help="The limit for one engine.  [default: 1800]",
    ),
    click.option("--no-check", is_flag=True, help="Do not compare the engines with their twins."),
)
planner = _together(
    _many("--shape", "shape", _RANGE, "An input's range, as in ids=1x1:2x16:8x256, or one shape."),
    click.option(
        "--shapes", "shapes_file", metavar="FILE", help="Ranges as JSON: {input: [min, opt, max]}."
    ),
    _many("--dim", "dim", _RANGE, "A named dimension's range, as in batch=1:2:8."),
    *(
        click.option(
            f"--{end}-shapes",
            f"--{end}Shapes",
            f"{end}_shapes",
            metavar="a:1x3,b:1x8",
            help=f"The {end} shapes, as trtexec spells them.",
        )
        for end in ("min", "opt", "max")
    ),
    _many(
        "--sample", "samples", "FEED", "Real inputs, for sizes that depend on data and for checks."
    ),
    _one_of("strategy", "auto minimises predicted latency; fewest offloads all that it can."),
    click.option(
        "--min-block-size",
        type=int,
        metavar="N",
        help="Engines of fewer nodes go to the CPU.  [default: 1]",
    ),
    _many("--exclude-op", "exclude_ops", "OP", "Keep an operator type on the CPU."),
    _many("--exclude-node", "exclude_nodes", "GLOB", "Keep nodes on the CPU."),
    _many("--exclude-tensor", "exclude_tensors", "TENSOR", "Keep a tensor's producer on the CPU."),
    _many("--cut-at", "cut_at", "TENSOR", "No block spans this tensor."),
    _many("--input-only-op", "input_only_ops", "OP", "This operator may only begin an engine."),
    _one_of("precision", "fp16 rewrites the engines to half precision."),
    click.option(
        "--dequantize", is_flag=True, help="Turn dynamically quantised operators back into float."
    ),
    click.option(
        "--tf32/--no-tf32",
        default=True,
        help="Let float32 products use TF32, as TensorRT does by default.",
    ),
    click.option(
        "--kernels",
        is_flag=True,
        help="Use our CUDA kernels for NonZero, NonMaxSuppression and RoiAlign.",
    ),
    click.option(
        "--device-profile", metavar="FILE", help="The figures from which auto predicts latency."
    ),
    _custom_ops,
    builder,
)
session = _together(
    click.option(
        "--device",
        type=click.Choice(["auto", "cuda", "cpu"]),
        default="auto",
        show_default=True,
        help="auto falls back to the CPU, with a warning.",
    ),
    click.option("--device-id", type=int, default=0, metavar="N", help="Which GPU."),
    _custom_ops,
    _plugins,
)


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags of `planner` as the keywords of `plan` and `build`. --shape overrides --shapes."""
    from partitioner.planning.ranges import read_shapes
    from partitioner.planning.spelling import assignments

    flags = dict(flags)
    file = flags.pop("shapes_file")
    flags["shapes"] = (read_shapes(Path(file)) if file else {}) | assignments(
        "--shape", flags.pop("shape")
    )
    flags["dims"] = assignments("--dim", flags.pop("dim"))
    return flags


def check_target(path: str | None, *inputs: str | None) -> None:
    """Refuse to write over what the command reads, or over a model."""
    if path is None:
        return
    target = Path(path).expanduser().resolve()
    for name in filter(None, inputs):
        if target.is_relative_to(Path(name).expanduser().resolve()):
            raise OptionError(f"writing {path} would change the input {name}; name another file")
    if target.suffix.lower() == ".onnx" and target.exists():
        raise OptionError(f"writing {path} would destroy a model; name another file")


def write_file(path: str, write: Callable[[Path], object]) -> None:
    """A failure leaves an earlier file whole."""
    target = Path(path).expanduser()
    direct = target.exists() and not target.is_file()  # such as /dev/stdout
    partial = target if direct else target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(partial)
            if not direct:
                partial.replace(target)
        finally:
            if not direct:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}; name another file") from error
