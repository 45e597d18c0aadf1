"""A mapping that loads images on access, for collections that do not fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np


class LazyImages(Mapping[int, np.ndarray]):
    def __init__(self, indices: Iterable[int], load: Callable[[int], np.ndarray]) -> None:
        self._indices, self._load = dict.fromkeys(sorted(indices)), load

    def __getitem__(self, index: int) -> np.ndarray:
        if index not in self:
            raise KeyError(index)
        return self._load(index)

    def __contains__(self, index: object) -> bool:
        return index in self._indices

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)
