"""The options of `plan` and `build`. Each is named as its flag is."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from partitioner.errors import OptionError

PathLike = str | os.PathLike[str]

CHOICES = {
    "strategy": ("auto", "fewest", "paddle", "mxnet"),
    "precision": ("fp32", "fp16"),
    "tensorrt": ("auto", "classic", "rtx"),
}
# A flag that may be repeated is singular; as a keyword it may be singular or plural.
_PLURALS = {
    "shape": "shapes",
    "dim": "dims",
    "sample": "samples",
    "exclude_op": "exclude_ops",
    "exclude_node": "exclude_nodes",
    "exclude_tensor": "exclude_tensors",
    "input_only_op": "input_only_ops",
    "custom_op_library": "custom_op_libraries",
    "plugin_library": "plugin_libraries",
}


@dataclasses.dataclass(frozen=True)
class Options:
    shapes: Mapping[str, Any] | PathLike | None = None
    min_shapes: str | None = None
    opt_shapes: str | None = None
    max_shapes: str | None = None
    dims: Mapping[str, Any] | None = None
    samples: Sequence[Mapping[str, Any] | PathLike] = ()
    strategy: str = "auto"
    min_block_size: int = 1
    exclude_ops: Sequence[str] = ()
    exclude_nodes: Sequence[str] = ()
    exclude_tensors: Sequence[str] = ()
    cut_at: Sequence[str] = ()
    input_only_ops: Sequence[str] = ()
    precision: str = "fp32"
    dequantize: bool = False
    kernels: bool = False
    tensorrt: str = "auto"
    tf32: bool = True
    device_profile: PathLike | None = None
    custom_op_libraries: Sequence[PathLike] = ()
    plugin_libraries: Sequence[PathLike] = ()
    cache_dir: PathLike | None = None
    no_cache: bool = False
    jobs: int | None = None
    build_timeout: float = 1800
    no_check: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        fields = {field.name: field.default for field in dataclasses.fields(cls)}
        found: dict[str, Any] = {}
        for keyword, value in keywords.items():
            name = _PLURALS.get(keyword, keyword)
            if name not in fields:
                close = difflib.get_close_matches(keyword, fields, 1)
                hint = (
                    f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(fields)}"
                )
                raise OptionError(f"there is no option {keyword!r}; {hint}")
            if name in found:
                raise OptionError(
                    f"the option {name!r} is given twice, once as {keyword!r}; keep one"
                )
            if value is not None:
                found[name] = _listed(name, value) if fields[name] == () else value
        return cls(**found)

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise OptionError(
                    f"{name} is {getattr(self, name)!r}; choose from {', '.join(allowed)}"
                )
        for name, kinds in (
            ("min_block_size", int),
            ("jobs", int),
            ("build_timeout", (int, float)),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kinds) and value > 0):
                raise OptionError(f"{name} is {value!r}; give a number above 0")
        if not isinstance(self.dims or {}, Mapping):
            raise OptionError(f"dims is {self.dims!r}; give {{name: (min, opt, max)}}")


def folder_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"the folder is given as {path!r}; give its path")
    return Path(path).expanduser().resolve()


def libraries(paths: Sequence[PathLike] | PathLike) -> tuple[str, ...]:
    """Absolute paths, so that the loader never searches for a library of the same name."""
    found = [Path(path).expanduser().absolute() for path in _listed("libraries", paths)]
    for path in found:
        if not path.is_file():
            raise OptionError(f"the library {path} does not exist; check the path")
    return tuple(map(str, found))


def _listed(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str | os.PathLike | Mapping):
        return (value,)
    try:
        return tuple(value)
    except TypeError:
        raise OptionError(f"{name} is {value!r}; give one value or a list") from None
