"""Holds a drop-in session's model files open, and copies them for whoever needs a path."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import NamedTuple

from partitioner.errors import ModelError
from partitioner.model.identity import ModelIdentity
from partitioner.system.holding import held_path, hold_open
from partitioner.system.paths import real_path


class ModelFiles(NamedTuple):
    """Where to read a model's files, even once they have been deleted or renamed over."""

    name: str
    paths: dict[str, str]  # by location relative to the model, whose own is its name
    descriptors: list[int]  # which a process that reads those paths must inherit


def hold_files(model: Path, identity: ModelIdentity, holder: object) -> ModelFiles:
    """Keep the model's files open for as long as `holder` lives, unless they are very many."""
    files = {location: model.parent / location for location in (model.name, *identity.locations)}
    descriptors = hold_open(set(files.values()), holder)
    paths = {location: str(held_path(file, descriptors)) for location, file in files.items()}
    return ModelFiles(model.name, paths, list(descriptors.values()))


def private_copy(model: ModelFiles | bytes, folder: Path) -> Path | bytes:
    """Copy the model and its weights to a new folder, where nothing changes them."""
    if isinstance(model, bytes):
        return model
    for location, path in model.paths.items():
        if not real_path(target := folder / location).is_relative_to(real_path(folder)):
            raise ModelError(
                f"the weights in {location!r} are outside the model's folder; save the model "
                "beside them"
            )
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        except OSError as error:
            raise ModelError(
                f"cannot copy {location} to {folder}: {error.strerror}; keep it in place, and "
                "leave room for it there"
            ) from error
    return folder / model.name
