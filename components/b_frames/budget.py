"""The optional cap on the repairs of a GoP. Costs are fractions of a frame."""

from collections import defaultdict

from ..propagation.repair_regions import RepairRegion

MIN_REPAIR_COST = 0.1  # a model needs this much context, however small the mask
MODEL_CALL_COST = 0.4  # a call's fixed overhead makes smaller windows no cheaper
COST_EPSILON = 1e-9  # absorbs the rounding of sums of costs


class RepairBudget:
    """The first planning pass accepts every repair. If they exceed the cap, a second pass accepts only the worst."""

    def __init__(self, total: float | None, min_cost: float) -> None:
        self._unreserved, self._min_cost = total, max(min_cost, MIN_REPAIR_COST)
        # Under a cap, regions are merged only if that spends no more of it.
        self.merge_cost = max(self._min_cost, MODEL_CALL_COST) if total is None else self._min_cost
        self._candidates: list[tuple[float, int, float]] = []  # severity, position and cost
        self._reserved: dict[int, float] | None = defaultdict(float) if total == 0 else None  # by position

    def accept_repair(self, position: int, region: RepairRegion) -> bool:
        cost = max(region.box_fraction, self._min_cost)
        if self._reserved is None or self._unreserved is None:
            self._candidates.append((region.severity, position, cost))
            return True
        # A region may have grown since the first pass, and then also takes from the remainder.
        reserved = self._reserved[position]
        if not reserved or cost > reserved + self._unreserved + COST_EPSILON:
            return False
        self._unreserved, self._reserved[position] = self._unreserved - max(cost - reserved, 0), max(reserved - cost, 0)
        return True

    def reserve_for_worst(self) -> bool:
        """End the first pass, and return whether a second one is needed."""
        if self._unreserved is None or sum(cost for *_, cost in self._candidates) <= self._unreserved + COST_EPSILON:
            return False
        self._reserved = defaultdict(float)
        for _, position, cost in sorted(self._candidates, reverse=True):
            if cost <= self._unreserved + COST_EPSILON:
                self._unreserved -= cost
                self._reserved[position] += cost
        return True
