"""Reads protobuf's wire format, to find a model's weights without copying them."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import IO, NamedTuple

INLINE_BYTES = 16 << 10  # a tensor of up to this size is no weight: it stays inside its model

_VARINT, _EIGHT_BYTES, DELIMITED = 0, 1, 2
_SIZES = {_VARINT: 0, _EIGHT_BYTES: 8}  # of the contents, by wire type

# The fields of onnx.proto that lead to a tensor's numbers, and what each of them holds.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {4: "numbers", 9: "numbers"},
}


class WireField(NamedTuple):
    number: int  # 0 unless it is a message, a string or bytes
    whole: memoryview
    contents: memoryview
    offset: int  # of the contents, in the message


class ByteRange(NamedTuple):
    offset: int
    length: int


def mapped_bytes(file: IO[bytes]) -> memoryview:
    """Map a file that is not empty. Use it only briefly: reading past a truncation is a crash."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def fields(message: memoryview) -> Iterator[WireField]:
    """Yield the fields of a message. Raise IndexError if it ends in the middle of one."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            position += 1
            value |= (message[position - 1] & 0x7F) << shift
            if message[position - 1] < 0x80:
                break
        return value

    while (start := position) < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == _VARINT:
            varint()  # skip its value
        size = varint() if wire_type == DELIMITED else _SIZES.get(wire_type, 4)
        offset, position = position, position + size
        if position > len(message):
            raise IndexError(position)
        number = number if wire_type == DELIMITED else 0
        yield WireField(number, message[start:position], message[offset:position], offset)


def weight_ranges(model: memoryview) -> list[ByteRange]:
    """Return where the numbers of a model's weights lie, in order. IndexError if it is damaged."""
    ranges, pending = [], [("model", model, 0)]
    while pending:
        kind, message, start = pending.pop()
        if kind == "numbers":
            ranges.append(ByteRange(start, len(message)))
            continue
        for field in fields(message):
            if len(field.contents) > INLINE_BYTES and field.number in _ROUTES[kind]:
                pending.append((_ROUTES[kind][field.number], field.contents, start + field.offset))
    return sorted(ranges)


def without_ranges(model: memoryview, ranges: list[ByteRange]) -> bytes:
    """Return the bytes around the ranges, for a search. They are no longer a model."""
    starts = [0, *(offset + length for offset, length in ranges)]
    ends = [*(offset for offset, _ in ranges), len(model)]
    return b"".join(model[start:end] for start, end in zip(starts, ends, strict=True))
