"""The figures from which latency is predicted."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import msgspec

from partitioner.errors import OptionError
from partitioner.paths import PathLike, as_path
from partitioner.tensors.feeds import read_json

Rate = Annotated[float, msgspec.Meta(ge=1e-3, le=1e9)]
Delay = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class DeviceProfile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The default rates are half of the data-sheet peaks; the default delays are assumptions."""

    source: str = "data sheets of a GeForce RTX 4070, PCIe 4.0 x16 and an 8-core AVX2 CPU"
    gpu_gflops: Rate = 14_500
    gpu_gbytes_per_s: Rate = 250
    cpu_gflops: Rate = 450
    cpu_gbytes_per_s: Rate = 25
    copy_gbytes_per_s: Rate = 16
    copy_us: Delay = 8
    launch_us: Delay = 20  # per engine
    sync_us: Delay = 10  # per engine
    gpu_node_us: Delay = 2
    cpu_node_us: Delay = 1
    cpu_block_us: Delay = 15


def read_profile(path: PathLike | None) -> DeviceProfile:
    """A file may set any of the figures; the rest keep their defaults."""
    if path is None:
        return DeviceProfile()
    document = read_json(as_path(path), OptionError)
    try:
        profile = msgspec.convert(document, DeviceProfile)
    except msgspec.ValidationError as error:
        fields = ", ".join(DeviceProfile.__struct_fields__)
        raise OptionError(
            f"{path} is not a device profile: {error}; its fields are {fields}"
        ) from error
    return (
        profile
        if "source" in document
        else msgspec.structs.replace(profile, source=Path(path).name)
    )
