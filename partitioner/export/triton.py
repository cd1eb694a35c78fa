"""Writes a model for Triton's Python backend that serves the bundle."""

from __future__ import annotations

import re
import shutil
import zlib
from importlib import resources
from pathlib import Path

import msgspec
from google.protobuf.text_encoding import CEscape

from partitioner.bundle.format import Plan
from partitioner.bundle.reader import CHECKSUMS, Bundle
from partitioner.bundle.writer import not_a_bundle, seal, staged
from partitioner.errors import OptionError
from partitioner.system.paths import PathLike, as_path, real_path
from partitioner.tensors.metadata import NO_VERSION, ModelMetadata
from partitioner.tensors.signature import Port

_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "object": "STRING"}
_ON_GPU = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'
_OURS = {"config.pbtxt", "1", "1/model.py", "1/bundle", "1/__pycache__"}


def export_triton(
    bundle: Bundle,
    repository: PathLike,
    name: str | None = None,
    instances: int = 1,
    instance_kind: str = "auto",
    max_batch_size: int = 0,
) -> Path:
    """Add the bundle to a Triton repository, beside other models. Return the model's folder."""
    stem = re.sub(r"[^\w.-]", "_", bundle.path.name.removesuffix(".bundle"), flags=re.ASCII)
    name = name or stem.lstrip(".") or "model"
    if not re.fullmatch(r"[\w-][\w.-]*", name, re.ASCII):
        raise OptionError(
            f"--name {name!r} is not a Triton model name; use letters, digits, '_', '-' and '.'"
        )
    plan = bundle.plan
    lines = [f'name: "{name}"', 'backend: "python"', f"max_batch_size: {max_batch_size}"]
    inputs = [*plan.signature.inputs, *_initializer_inputs(plan, max_batch_size)]
    for side, ports in (("input", inputs), ("output", plan.signature.outputs)):
        distinct = {port.name: port for port in ports}.values()
        lines += [_port_config(plan, side, port, max_batch_size) for port in distinct]
    lines.append(f"instance_group {{ count: {instances} kind: KIND_{instance_kind.upper()} }}")
    lines += ["dynamic_batching { }"] if max_batch_size else []
    if instance_kind != "cpu":
        lines.append(_ON_GPU)
    lines += _parameters(plan.metadata)
    target = as_path(repository) / name
    resolved = real_path(target)
    if bundle.path.is_relative_to(resolved) or resolved.is_relative_to(bundle.path):
        raise OptionError(
            f"{target} and the bundle overlap; name another folder with -o, or another --name"
        )
    with staged(target, _not_an_export) as folder:
        (folder / "config.pbtxt").write_text(_with_checksum("\n".join(lines) + "\n"), "ascii")
        for file in (*bundle.files, CHECKSUMS):
            (folder / "1/bundle" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.path / file, folder / "1/bundle" / file)
        bundle.copy_weights(folder / "1/bundle")
        if plan.borrowed:  # the copy holds those weights
            seal(folder / "1/bundle", msgspec.structs.replace(plan, borrowed={}))
        script = resources.files("partitioner.export") / "triton_model.py"
        (folder / "1/model.py").write_bytes(script.read_bytes())
    return target


def _initializer_inputs(plan: Plan, max_batch_size: int) -> list[Port]:
    """Return the fed initializers as optional inputs. Raise OptionError if batching is on."""
    fed = plan.signature.fed
    if fed and max_batch_size:
        raise OptionError(
            f"--max-batch-size joins requests, which may each feed another {fed[0].name!r}; leave "
            "batching off, or build without --fed-initializer"
        )
    return [msgspec.structs.replace(port, type=f"optional({port.type})") for port in fed]


def _port_config(plan: Plan, side: str, port: Port, max_batch_size: int) -> str:
    """Return the line of config.pbtxt that declares an input or an output."""
    subject, dtype = f"{side} {port.name!r}", port.dtype
    if side == "input" and dtype is None:
        problem = f"Triton takes only tensors, and {subject} is a {port.type}"
        raise OptionError(f"{problem}; change the model's inputs")
    if side == "output" and (dtype is None or port.optional):  # it is served as one JSON string
        port = Port(port.name, "tensor(string)", [], True)
        dtype = port.dtype
    assert dtype is not None
    if dtype.kind not in "biufO" or dtype.isbuiltin != 1:
        raise OptionError(f"Triton has no array for {subject}, a {port.type}; cast it in the model")
    shape = port.shape
    if not port.ranked:
        if (typical := plan.tensors[port.name].shape) is None:
            remedy = "declare it in the model, or build with --sample"
            raise OptionError(f"Triton needs the rank of {subject}; {remedy}")
        shape = [None] * len(typical)
    dims = [size if isinstance(size, int) and size > 0 else -1 for size in shape]
    if max_batch_size:
        if not dims or dims.pop(0) != -1:
            raise OptionError(
                f"--max-batch-size needs a dynamic first axis on {subject}; leave batching off"
            )
        if side == "input" and port.name in plan.input_ranges:
            _check_batch_sizes(plan, port.name, max_batch_size)
    optional = " optional: true" if side == "input" and port.optional else ""
    fields = f"data_type: TYPE_{_TYPES.get(dtype.name, dtype.name.upper())} dims: {dims or [1]}"
    return f"{side} {{ name: {_quoted(port.name)} {fields}{optional} }}"


def _parameters(metadata: ModelMetadata) -> list[str]:
    """Return the metadata as parameters for clients, prefixed so that the server ignores them."""
    fields = msgspec.structs.asdict(metadata)
    custom = fields.pop("custom_metadata_map")
    stated = {name: value for name, value in fields.items() if value and value != NO_VERSION}
    entries = {f"onnx.{name}": str(value) for name, value in stated.items()}
    entries |= {f"onnx.metadata.{key}": value for key, value in custom.items()}
    return [
        f"parameters {{ key: {_quoted(key)} value {{ string_value: {_quoted(value)} }} }}"
        for key, value in entries.items()
    ]


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), False)}"'


def _check_batch_sizes(plan: Plan, name: str, max_batch_size: int) -> None:
    """Raise OptionError if the profiles miss a batch size that Triton may make."""
    profiles = plan.profiles or [plan.input_ranges]
    spans = sorted((ranges[name].min[0], ranges[name].max[0]) for ranges in profiles)
    if (most := plan.input_ranges[name].max[0]) < max_batch_size:
        raise OptionError(
            f"the bundle takes at most {most} rows of input {name!r}; lower --max-batch-size, or "
            "build with a wider range"
        )
    reach = spans[0][1]
    for low, high in spans:
        if reach + 1 < low and reach < max_batch_size:
            raise OptionError(
                f"no profile takes {reach + 1} rows of input {name!r}; lower --max-batch-size, or "
                "build with profiles that leave no gap"
            )
        reach = max(reach, high)


def _with_checksum(text: str) -> str:
    """Prefix the text with its checksum, by which a later export sees that it is unedited."""
    return f"# Written by `partitioner export` ({zlib.crc32(text.encode()):08x})\n{text}"


def _not_an_export(folder: Path) -> str | None:
    config = folder / "config.pbtxt"
    text = config.read_text("utf-8", "replace") if config.is_file() else ""
    if text != _with_checksum(text.partition("\n")[2]):
        return "its config.pbtxt has been edited, or is not from an earlier export"
    for path in (*folder.glob("*"), *folder.glob("1/*")):
        if (name := path.relative_to(folder).as_posix()) not in _OURS:
            return f"it holds {name}, which is no part of an export"
    return not_a_bundle(folder / "1/bundle")
