"""The range of each model input, from flags, files, dimension names and samples."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partitioner.errors import OptionError
from partitioner.model.feeds import read_json
from partitioner.model.signature import Feed, Port, Signature, unknown_name
from partitioner.planning.options import Options
from partitioner.planning.spelling import Triple, dim_triple, shape_list, shape_triple

_DEFAULT_BATCH = 1, 1, 8
_NOT_NAMES = ("", "?", "-1", "None", "none", "unk", "unknown")

Span = tuple[int, int, int]


@dataclass(frozen=True)
class InputRange:
    shapes: Triple
    names: list[str | None]  # per axis; axes of one name and range are taken to be equal


def input_ranges(
    signature: Signature, options: Options, samples: Sequence[Feed], notes: list[str]
) -> dict[str, InputRange]:
    """One range per tensor input. What had to be assumed is added to `notes`."""
    ports = {port.name: port for port in signature.inputs if port.dtype is not None}
    given = _given_shapes(options, ports)
    by_name = _given_dims(options, ports)
    for name, stated in given.items():
        for label, span in zip(_names(ports[name]), zip(*stated, strict=True), strict=False):
            if label is not None:
                by_name.setdefault(label, span)
    ranges: dict[str, InputRange] = {}
    missing: list[Port] = []
    for name, port in ports.items():
        triple = given.get(name) or _implied(port, by_name, samples, notes)
        if triple is None and (port.ranked or not port.optional):
            missing.append(port)
        elif triple is not None:
            ranges[name] = InputRange(
                triple, _names(port) if port.ranked else [None] * len(triple[0])
            )
    if unranked := [port.name for port in missing if not port.ranked]:
        raise OptionError(
            f"the model does not declare the rank of {unranked[0]!r}; give real inputs with "
            "--sample, "
            f"or add {shlex.quote(f'--shape={unranked[0]}=MIN:OPT:MAX')}, as in 1x3:2x3:8x3"
        )
    if missing:
        flags = " ".join(f"--shape {shlex.quote(_suggestion(port, by_name))}" for port in missing)
        raise OptionError(
            f"no range is known for {', '.join(repr(port.name) for port in missing)}, and TensorRT "
            f"needs one for each dynamic dimension; adjust and add: {flags}"
        )
    return ranges


def _given_shapes(options: Options, ports: Mapping[str, Port]) -> dict[str, Triple]:
    shapes: Any = options.shapes or {}
    if isinstance(shapes, str | os.PathLike):
        shapes = read_shapes(Path(shapes))
    if not isinstance(shapes, Mapping):
        raise OptionError(f"shapes is {shapes!r}; give {{input: (min, opt, max)}} or a JSON file")
    lists = {
        "--min-shapes": options.min_shapes,
        "--opt-shapes": options.opt_shapes,
        "--max-shapes": options.max_shapes,
    }
    low, middle, high = (shape_list(flag, text or "", ports) for flag, text in lists.items())
    shapes = dict(shapes)
    for name in {**low, **middle, **high}:
        if name in shapes:
            raise OptionError(f"{name!r} has a range from both --shape and --opt-shapes; keep one")
        if (name in low, name in middle, name in high) not in ((True,) * 3, (False, True, False)):
            raise OptionError(f"{name!r} needs all of {', '.join(lists)}, or --opt-shapes alone")
        shapes[name] = [side.get(name, middle[name]) for side in (low, middle, high)]
    given = {}
    for name, value in shapes.items():
        if name not in ports:
            raise OptionError(f"a range was given, but {unknown_name('tensor input', name, ports)}")
        given[name] = shape_triple(f"the range of {name!r}", value)
        for shape in given[name]:
            if problem := ports[name].misfit(tuple(shape)):
                raise OptionError(f"the range of {name!r} {problem}; correct the range")
    return given


def read_shapes(path: Path) -> dict[str, Any]:
    document = read_json(path.expanduser(), OptionError)
    if not isinstance(document, dict):
        raise OptionError(f'{path} does not hold ranges; write {{"input": [min, opt, max]}}')
    return document


def _given_dims(options: Options, ports: Mapping[str, Port]) -> dict[str, Span]:
    known = list(dict.fromkeys(name for port in ports.values() for name in _names(port) if name))
    found = {}
    for name, value in (options.dims or {}).items():
        if name not in known:
            raise OptionError(
                f"--dim was given, but {unknown_name('input dimension', name, known)}"
            )
        found[name] = dim_triple(f"the range of dimension {name!r}", value)
    return found


def _names(port: Port) -> list[str | None]:
    return [
        size if isinstance(size, str) and size not in _NOT_NAMES else None for size in port.shape
    ]


def _implied(
    port: Port, by_name: dict[str, Span], samples: Sequence[Feed], notes: list[str]
) -> Triple | None:
    seen = [sample[port.name].shape for sample in samples if sample[port.name] is not None]
    if not port.ranked and len({len(shape) for shape in seen}) != 1:
        return None
    declared = port.shape if port.ranked else [None] * len(seen[0])
    spans: list[Span] = []
    for axis, size in enumerate(declared):
        if isinstance(size, int):
            spans.append((size, size, size))
        elif size in by_name:
            spans.append(by_name[size])
        elif seen or axis == 0:
            sizes = [shape[axis] for shape in seen]
            spans.append((min(sizes), sizes[0], max(sizes)) if sizes else _DEFAULT_BATCH)
            notes.append(
                f"axis {axis} of {port.name!r} has no range, so it gets "
                f"{':'.join(map(str, spans[-1]))}"
                f"{' from the samples' if seen else ''}; set one with --shape or --dim"
            )
        else:
            return None
    return [span[0] for span in spans], [span[1] for span in spans], [span[2] for span in spans]


def _suggestion(port: Port, by_name: dict[str, Span]) -> str:
    spans = [
        (size,) * 3
        if isinstance(size, int)
        else by_name.get(size or "", (1, 64, 256) if axis else _DEFAULT_BATCH)
        for axis, size in enumerate(port.shape)
    ]
    return f"{port.name}=" + ":".join(
        "x".join(map(str, shape)) for shape in zip(*spans, strict=True)
    )
