"""Compare the layers of made-up jobs, as they are drawn, with what those jobs held.

python -m tests.report.tab.made_up_layers COUNT
"""

import sys
import tempfile
from unittest import mock

import numpy as np

from guardtrain.log.write import background_writer
from tests.report.tab.made_up_jobs import write_job
from tests.report.tab.support import lines_of, view_of


def errors_and_unknown(folder, truth, rank):
    """As shares of the peak: each layer's largest error that "not known" does not cover, and the mean of that layer."""
    steps = sorted(truth)
    lines = lines_of(view_of(folder, rank=rank), "host stack")
    drawn = {name: np.interp(steps, list(points), list(points.values())) for name, points in lines.items()}
    unknown = drawn.pop("not known", np.zeros(len(steps)))
    peak = max(sum(layers.values()) for layers in truth.values())
    errors = {}
    for name in {*drawn, *(name for layers in truth.values() for name in layers)}:
        excess = drawn.get(name, 0) - np.array([truth[step].get(name, 0) for step in steps])
        errors[name] = max(excess.max(), (-excess - unknown).max()) / peak
    return errors, unknown.mean() / peak


@mock.patch.object(background_writer.BackgroundWriter, "wake", lambda self: None)
@mock.patch.object(background_writer, "ROUND_SECONDS", 10**6)  # or the clock would decide where windows end
def compare(count):
    """The largest error and the mean of "not known", by seed and rank."""
    largest, unknown = {}, {}
    for seed in range(count):
        with tempfile.TemporaryDirectory() as folder:
            for rank, truth in write_job(folder, seed).items():
                errors, unknown[seed, rank] = errors_and_unknown(folder, truth, rank)
                largest[seed, rank] = max(errors.values())
    return largest, unknown


if __name__ == "__main__":
    largest, unknown = compare(int(sys.argv[1]))
    not_known = np.mean([*unknown.values()])
    print(f"{len(largest):,} ranks; off by {max(largest.values()):.1%} at most; {not_known:.1%} not known")
