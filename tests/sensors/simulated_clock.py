"""The sensors' clock, SIMULATED, so that which steps get a dear reading does not depend on the machine or its load."""

from guardtrain.sensors import pace

SECONDS_A_LOOK = 0.002  # the sensors look at the clock once or twice a batch, so this is a small model's step
CPU_SECONDS_A_LOOK = 0.00005  # and once at each end of a dear reading


class SimulatedClock:
    def __init__(self, monkeypatch):
        self._now = self._cpu_time = 0.0
        monkeypatch.setattr(pace, "now", self.now)
        monkeypatch.setattr(pace, "cpu_time", self.cpu_time)

    def now(self):
        self._now += SECONDS_A_LOOK
        return self._now

    def cpu_time(self):
        return self.spend(CPU_SECONDS_A_LOOK)

    def spend(self, seconds):
        self._cpu_time += seconds
        return self._cpu_time
