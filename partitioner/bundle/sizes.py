"""Works out where a bundle's bytes are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from partitioner.bundle.format import Plan, all_blocks


def record_file_sizes(plan: Plan, folder: Path, weights: Mapping[str, Collection[str]]) -> None:
    """Record the files' sizes in the plan. `weights` lists the weight files of each model."""
    blocks, summary = list(all_blocks(plan.blocks)), plan.summary
    engines = {b.engine: weights[b.source] for b in blocks if b.engine and b.source}
    stored = {name for files in weights.values() for name in files}
    stored -= plan.borrowed.keys()
    sizes = {name: (folder / name).stat().st_size for name in (*engines, *weights, *stored)}
    sizes |= {name: weight.size for name, weight in plan.borrowed.items()}

    def total(names: Iterable[str]) -> int:
        return sum(sizes[name] for name in set(names))

    for block in blocks:
        block.engine_bytes = sizes[block.engine] if block.engine else None
        block.weight_bytes = total(weights[block.source]) if block.source else None
    summary.engine_bytes = total(engines)
    summary.weight_bytes, summary.model_bytes = total(stored), total(weights)
    holders = Counter(name for files in engines.values() for name in set(files))
    summary.repeated_bytes = sum(sizes[name] * (count - 1) for name, count in holders.items())
    others = (name for model, files in weights.items() if model != plan.original for name in files)
    summary.original_bytes = total(stored.difference(others))
