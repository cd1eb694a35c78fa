"""The range of each model input, from flags, files, dimension names and samples."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from partitioner.errors import OptionError
from partitioner.notes import Note, Topic
from partitioner.options import Options
from partitioner.paths import as_path
from partitioner.shapes.spelling import AxisRange, read_axis_range, read_range, shape_list
from partitioner.tensors.feeds import read_json
from partitioner.tensors.ranges import Range
from partitioner.tensors.signature import Feed, Port, Signature, unknown_name

_DEFAULT_BATCH = 1, 1, 8
_NOT_NAMES = ("", "?", "-1", "None", "none", "unk", "unknown")


def input_ranges(
    signature: Signature, options: Options, samples: Sequence[Feed]
) -> tuple[dict[str, Range], list[Note]]:
    """One range per tensor input, and what had to be assumed."""
    ports = {port.name: port for port in signature.inputs if port.dtype is not None}
    given = _given_shapes(options, ports)
    by_name = _given_dims(options, ports)
    for name, stated in given.items():
        for label, own in zip(axis_names(ports[name]), zip(*stated, strict=True), strict=False):
            if label is not None:
                by_name.setdefault(label, own)
    ranges: dict[str, Range] = {}
    notes: list[Note] = []
    missing: list[Port] = []
    for name, port in ports.items():
        if found := given.get(name) or _implied(port, by_name, samples, notes):
            ranges[name] = found
        elif port.ranked or not port.optional:
            missing.append(port)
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
    return ranges, notes


def _given_shapes(options: Options, ports: Mapping[str, Port]) -> dict[str, Range]:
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
        given[name] = read_range(f"the range of {name!r}", value)
        for shape in given[name]:
            if problem := ports[name].misfit(tuple(shape)):
                raise OptionError(f"the range of {name!r} {problem}; correct the range")
    return given


def read_shapes(path: Path) -> dict[str, Any]:
    document = read_json(as_path(path), OptionError)
    if not isinstance(document, dict):
        raise OptionError(f'{path} does not hold ranges; write {{"input": [min, opt, max]}}')
    return document


def _given_dims(options: Options, ports: Mapping[str, Port]) -> dict[str, AxisRange]:
    known = list(
        dict.fromkeys(name for port in ports.values() for name in axis_names(port) if name)
    )
    found = {}
    for name, value in (options.dims or {}).items():
        if name not in known:
            raise OptionError(
                f"--dim was given, but {unknown_name('input dimension', name, known)}"
            )
        found[name] = read_axis_range(f"the range of dimension {name!r}", value)
    return found


def axis_names(port: Port) -> list[str | None]:
    """Axes of one name and one range are taken to be equal."""
    return [
        size if isinstance(size, str) and size not in _NOT_NAMES else None for size in port.shape
    ]


def _implied(
    port: Port, by_name: dict[str, AxisRange], samples: Sequence[Feed], notes: list[Note]
) -> Range | None:
    seen = [sample[port.name].shape for sample in samples if sample[port.name] is not None]
    if not port.ranked and len({len(shape) for shape in seen}) != 1:
        return None
    declared = port.shape if port.ranked else [None] * len(seen[0])
    axes: list[AxisRange] = []
    for axis, size in enumerate(declared):
        if isinstance(size, int):
            axes.append((size, size, size))
        elif size in by_name:
            axes.append(by_name[size])
        elif seen or axis == 0:
            sizes = [shape[axis] for shape in seen]
            # A sample widens what a leading axis would get without one, and never narrows it.
            spanned = [*sizes, *(_DEFAULT_BATCH if axis == 0 and port.ranked else ())]
            axes.append((min(spanned), sizes[0] if sizes else _DEFAULT_BATCH[1], max(spanned)))
            words = (
                f"axis {axis} of {port.name!r} has no range, so it gets "
                f"{':'.join(map(str, axes[-1]))}"
                f"{' from the samples' if seen else ''}; set one with --shape or --dim"
            )
            notes.append(Note(Topic.RANGES, words))
        else:
            return None
    return Range(*([own[point] for own in axes] for point in range(3)))


def _suggestion(port: Port, by_name: dict[str, AxisRange]) -> str:
    axes = [
        (size,) * 3
        if isinstance(size, int)
        else by_name.get(size or "", (1, 64, 256) if axis else _DEFAULT_BATCH)
        for axis, size in enumerate(port.shape)
    ]
    return f"{port.name}=" + ":".join(
        "x".join(map(str, shape)) for shape in zip(*axes, strict=True)
    )
