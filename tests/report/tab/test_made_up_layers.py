"""The layers of made-up jobs, as they are drawn, against what those jobs held."""

import numpy as np
import pytest

from guardtrain.log.write import background_writer
from tests.report.tab.made_up_jobs import write_job
from tests.report.tab.support import lines_of, view_of

SEEDS = range(60)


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


@pytest.mark.slow
def test_no_layer_is_off_by_a_tenth_of_the_peak_unless_it_is_drawn_as_not_known(monkeypatch):
    monkeypatch.setattr(background_writer.BackgroundWriter, "wake", lambda self: None)
    monkeypatch.setattr(background_writer, "ROUND_SECONDS", 10**6)  # or the clock would decide where windows end
    unknowns = []
    for seed in SEEDS:
        for rank, truth in write_job(f"job_{seed}", seed).items():
            errors, unknown = errors_and_unknown(f"job_{seed}", truth, rank)
            assert max(errors.values()) <= 0.1, (seed, rank, errors)
            unknowns.append(unknown)
    assert np.mean(unknowns) < 0.08 and np.median(unknowns) < 0.02  # to know nothing would be easy
