"""One quantity that can run out: its latest reading, its limit and its history."""

import math

from guardtrain import policy
from guardtrain.diagnosis.amounts import Resource
from guardtrain.growth.detector import Detector, Rise
from guardtrain.growth.forecast import Forecast, Swing
from guardtrain.sizes import Size, format_size

_DESCRIPTOR_GROWTH = 128


class Gauge:
    """One quantity.

    Attributes:
        level: The latest reading.
        limit: The lower of `detected` and `explicit`.
        sharers: The ranks that draw on the same limit.
        rise: The latest rise that no case has taken up.
        calm_level, calm_limit: While `level` is at most the one and `limit` at least the other, a step needs no look.
    """

    def __init__(self, resource: Resource, name: str, device: str = "cpu") -> None:
        self.resource, self.name, self.device = resource, name, device
        self.samples: list[float] = []  # one a step, not yet given to the detector
        self._detector = Detector()
        self.calm_level, self.calm_limit = math.inf, 0.0
        self.swing = Swing()
        self.level = self.resting = 0.0
        self.limit = self.detected = self.explicit = self.max_growth = math.inf
        self.limit_name = ""
        self.capacity = math.inf
        self.sharers = 1
        self.rise: Rise | None = None

    @property
    def detector(self) -> Detector:
        self.catch_up()
        return self._detector

    def catch_up(self) -> None:
        """Give the detector its samples. In a batch they cost a fraction of what they would one by one."""
        if self.samples:
            add, threshold = self._detector.add, self.threshold
            for sample in self.samples:
                self.rise = add(sample, threshold) or self.rise
            self.samples.clear()

    def forget_history(self) -> None:
        self._detector, self.samples, self.rise = Detector(), [], None

    @property
    def is_explicit(self) -> bool:
        return self.explicit <= self.detected and math.isfinite(self.explicit)

    @property
    def threshold(self) -> float:
        room = self.limit - self.level
        if self.resource == "descriptors":
            return min(_DESCRIPTOR_GROWTH, max(16, room / 4))
        return policy.growth_threshold(self.max_growth, room)

    def format(self, amount: float) -> str:
        if self.resource == "descriptors":
            return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"
        return format_size(amount)

    def describe_limit(self) -> str:
        if self.is_explicit:
            return f"the {self.format(self.explicit)} {self.resource}_limit"
        return f"the {self.format(self.capacity)} {self.limit_name} limit"

    def set_limits(self, explicit: Size | None, max_growth: Size) -> None:
        self.explicit = explicit.of(self.detected) if explicit else math.inf
        self.limit = min(self.explicit, self.detected)
        self.max_growth = max_growth.of(self.limit)

    def forecast(self, rate: float, *, since: int, save: float = 0.0, most: float = math.inf) -> Forecast:
        high = max(self.level, self.detector.next_high(since))
        return Forecast(self.level, high, rate, self.limit, self.swing.size, save, most)
