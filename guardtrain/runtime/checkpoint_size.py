"""How much host memory a save would need."""

import math

from guardtrain import thresholds
from guardtrain.runtime.run import Run
from guardtrain.sensors import pace


class CheckpointSize:
    """Weighing the model is dear, so it has a time budget; but the estimate is never old when the room runs short."""

    def __init__(self, run: Run) -> None:
        self._run, self._pace = run, pace.Pace(share=0.0005)
        self._bytes, self._room_then = 0.0, math.inf

    def estimate(self, steps_run: int, room: float) -> float:
        run, has_shrunk = self._run, room < (1 - thresholds.CHECKPOINT_ROOM_SHARE) * self._room_then
        if run.save and (steps_run <= thresholds.WARM_UP_STEPS or has_shrunk or pace.now() >= self._pace.due_at):
            self._pace.begin()
            foreseen = run.program.training_state().checkpoint_bytes * run.save_factor
            self._bytes, self._room_then = max(foreseen, run.last_checkpoint_bytes()), room if room > 0 else -math.inf
            self._pace.end()
        return self._bytes
