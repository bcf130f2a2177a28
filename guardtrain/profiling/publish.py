"""Turning a trace's tables and chart into an event for TensorBoard."""

import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import text

from guardtrain.profiling import chart
from guardtrain.profiling.allocations import GROUPINGS, group, tabulate
from guardtrain.profiling.tracing import Recorder


def profile_event(recorder: Recorder, step: int) -> Any:
    summary = Summary()
    summary.MergeFrom(text("profile/summary", recorder.split().markdown()))
    for by in GROUPINGS:
        summary.MergeFrom(text(f"profile/by_{by}", tabulate(recorder.allocations, by).markdown()))
    modules = group(recorder.allocations, "module")
    summary.value.add(tag="profile/modules", image=chart.image_chart(modules))
    return Event(wall_time=time.time(), step=step, summary=summary)
