"""Exact neighbour search in tiles, written once for every framework.

A matrix product is fast, but its distances cancel. So it only proposes candidates, whose distances
then come from differences. A bound on its rounding shows that no other point can be nearer; where
it cannot, as with ties or distant clusters, that tile takes differences to every point.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.backends.runtime.setup import dtype_name

TILE = 2**22  # entries of a temporary array
_SPARE = 8  # candidates


class Search(ABC):
    """Points are [sets, n, d], in float32 or float64. A subclass spells each step."""

    shape: Callable[[Any], Any]  # with ints for the sizes that are known while tracing
    least: Callable[[Any, Any], Any]  # of two sizes
    where: Callable[..., Any]
    sum: Callable[..., Any]
    mean: Callable[..., Any]
    min: Callable[..., Any]
    sort: Callable[[Any], Any]
    top_k: Callable[[Any, Any], Any]  # values and indices; ties fall any way
    top_indices: Callable[[Any, Any], Any]  # the lowest index wins a tie
    take_along_axis: Callable[[Any, Any, int], Any]

    @abstractmethod
    def products(self, a: Any, b: Any) -> Any:
        """`a @ b.mT`, at the full precision of their dtype."""

    @abstractmethod
    def rows(self, among: Any, indices: Any) -> Any:
        """For [sets, n, count] indices, the [sets, n, count, d] points of each set."""

    @abstractmethod
    def if_all(self, flags: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Runs only one of the two."""

    @abstractmethod
    def by_tiles(self, function: Callable[[Any], Any], points: Any, cost: Any, count: Any) -> Any:
        """Joins the [sets, tile, count] results of runs of points. Each costs so many entries."""

    def __call__(self, points: Any, among: Any, count: Any) -> Any:
        (sets, n, width), size = self.shape(points), self.shape(among)[1]
        entries = sets * n * size * width
        if isinstance(entries, int) and entries <= TILE:
            return self.at_once(points, among, count)
        if isinstance(width, int):
            return self._by_products(points, among, count)
        return self._by_differences(points, among, count)

    def at_once(self, points: Any, among: Any, count: Any) -> Any:
        """It holds every difference."""
        return self._first(self._distances(points, among[:, None]), count)

    def _distances(self, points: Any, others: Any) -> Any:
        differences = points[:, :, None] - others
        distances = self.sum(differences * differences, -1)
        return self.where(distances < math.inf, distances, math.inf)

    def _first(self, distances: Any, count: Any) -> Any:
        return self.top_indices(-distances, count)

    def _by_differences(self, points: Any, among: Any, count: Any) -> Any:
        def search(tile: Any) -> Any:
            return self.at_once(tile, among, count)

        return self.by_tiles(search, points, math.prod(self.shape(among)), count)

    def _by_products(self, points: Any, among: Any, count: Any) -> Any:
        sets, size, width = self.shape(among)
        proposed = self.least(count + _SPARE, size)
        # Less every rounding error of the centring, the products and the differences.
        share = 1 - (2 * width + 8) * float(np.finfo(dtype_name(among.dtype)).eps)
        is_finite = self.sum(among * 0, -1) == 0
        finite = self.where(is_finite[..., None], among, 0)
        center = self.mean(finite, 1)[:, None]
        centered = finite - center
        squares = self.where(is_finite, share * self.sum(centered * centered, -1), math.inf)

        def search(tile: Any) -> Any:
            own = tile - center
            scores = self.products(2 * own, centered) - squares[:, None]
            scores, candidates = self.top_k(scores, proposed)
            # A slice of the scores would make XLA sort all of them.
            others_from = share * self.sum(own * own, -1) - self.min(scores, -1)
            candidates = self.sort(candidates)
            distances = self._distances(tile, self.rows(among, candidates))
            chosen = self._first(distances, count)
            furthest = self.take_along_axis(distances, chosen[..., -1:], -1)[..., 0]
            return self.if_all(
                furthest < others_from,
                lambda: self.take_along_axis(candidates, chosen, -1),
                lambda: self._by_differences(tile, among, count),
            )

        return self.by_tiles(search, points, sets * (size + proposed * width), count)
