"""The sensors' clock, SIMULATED, so that which steps get a dear reading does not depend on the machine or its load."""

import time

from guardtrain.sensing import pacing

SECONDS_A_LOOK = 0.002  # the sensors look at the clock once or twice a batch, so this is a small model's step


class SimulatedClock:
    def __init__(self, monkeypatch):
        self._now = self._cpu_time = 0.0
        self.cpu_seconds_a_look = 0.00005  # what each reading with a budget seems to cost
        monkeypatch.setattr(pacing, "now", self.now)
        monkeypatch.setattr(pacing, "cpu_time", self.cpu_time)
        monkeypatch.setattr("guardtrain.engine.observe.observer.time", self._time_of_a_calm_step)

    def now(self):
        self._now += SECONDS_A_LOOK
        return self._now

    def _time_of_a_calm_step(self):
        """No sensor looks at the clock in such a step, which takes as long as any other."""
        self._now += SECONDS_A_LOOK
        return time.time()

    def wait(self, seconds):
        self._now += seconds

    def cpu_time(self):
        return self.spend(self.cpu_seconds_a_look)

    def spend(self, seconds):
        self._cpu_time += seconds
        return self._cpu_time
