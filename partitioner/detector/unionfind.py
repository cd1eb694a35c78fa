"""Disjoint sets with path halving. The caller chooses which root survives a merge."""


class UnionFind:
    def __init__(self, size: int) -> None:
        self._parent = list(range(size))

    def find(self, item: int) -> int:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def attach(self, root: int, onto: int) -> None:
        self._parent[root] = onto
