"""Where each tensor lives as the blocks run, and so which copies a call makes.

Inputs start on the host, and outputs end there. A tensor is copied when the side that lacks it
first reads it, and then stays valid on both. A copy made inside a region is forgotten after it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from partitioner.backends import Backend

T = TypeVar("T", bound=Hashable)  # a tensor: a value while planning, and a name in a plan
T_co = TypeVar("T_co", covariant=True)


class Placed(Protocol[T_co]):
    """A block of a plan, or a group of the planner."""

    @property
    def backend(self) -> Backend: ...
    @property
    def inputs(self) -> Sequence[T_co]: ...
    @property
    def outputs(self) -> Sequence[T_co]: ...
    @property
    def deciding(self) -> Sequence[T_co]:
        """The inputs that the host reads in order to run it: a condition, or sizes."""

    @property
    def regions(self) -> Sequence[tuple[Sequence[Placed[T_co]], Sequence[T_co]]]:
        """The blocks and the results of each."""


@dataclass
class Residency(Generic[T]):
    """The state at one point of a call."""

    on_gpu: set[T] = field(default_factory=set)
    gpu_only: set[T] = field(default_factory=set)

    def written_on_gpu(self, tensors: Sequence[T]) -> None:
        self.on_gpu.update(tensors)
        self.gpu_only.update(tensors)

    def download(self, tensors: Iterable[T]) -> list[T]:
        """Returns those that the host lacked."""
        missing = [tensor for tensor in dict.fromkeys(tensors) if tensor in self.gpu_only]
        self.gpu_only.difference_update(missing)
        return missing

    def upload(self, tensors: Iterable[T]) -> list[T]:
        """Returns those that the GPU lacked."""
        missing = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self.on_gpu]
        self.on_gpu.update(missing)
        return missing

    def fork(self) -> Residency[T]:
        return Residency(set(self.on_gpu), set(self.gpu_only))


def reads_by_side(block: Placed[T], backend: Backend) -> tuple[Sequence[T], Sequence[T]]:
    """What the block reads on the host, and what on the GPU, when this backend runs it."""
    if backend.on_gpu:
        return block.deciding, [tensor for tensor in block.inputs if tensor not in block.deciding]
    return block.deciding if backend.has_regions else block.inputs, ()


def copies(
    blocks: Sequence[Placed[T]], results: Sequence[T], residency: Residency[T] | None = None
) -> Iterator[T]:
    """The tensors that one call copies, counting every region as if it ran once."""
    residency = residency or Residency()
    for block in blocks:
        on_host, on_gpu = reads_by_side(block, block.backend)
        yield from residency.download(on_host)
        yield from residency.upload(on_gpu)
        for inner, inner_results in block.regions:
            yield from copies(inner, inner_results, residency.fork())
        if block.backend.on_gpu:
            residency.written_on_gpu(block.outputs)
    yield from residency.download(results)
