"""Writing a trace's tables and chart to a TensorBoard event file."""

import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import text

from guardtrain.outputs.tensorboard import Writer
from guardtrain.profiling import chart
from guardtrain.profiling.allocations import GROUPINGS, group, tabulate
from guardtrain.profiling.tracing import Recorder


def publish(recorder: Recorder, step: int, writer: Writer) -> None:
    summary = Summary()
    summary.MergeFrom(text("profile/summary", recorder.split().markdown()))
    for by in GROUPINGS:
        summary.MergeFrom(text(f"profile/by_{by}", tabulate(recorder.allocations, by).markdown()))
    modules = group(recorder.allocations, "module")
    summary.value.add(tag="profile/modules", image=chart.image_chart(modules))
    writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
    writer.flush()
