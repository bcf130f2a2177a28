import html
import io
import re
import sys
import threading

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageColor
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard import SummaryWriter

from guardtrain import MemoryGuard, MemoryMonitor
from guardtrain.common.cards import Card
from guardtrain.common.text import terminal_text
from guardtrain.log.format.curves import Curve
from guardtrain.log.write.layout import LAYOUT_TAG
from guardtrain.log.write.point_buffer import DENSE_STEPS
from guardtrain.log.write.run_log import CHART_TAG, SUMMARY_TAG, TEXT_TAG, RunLog
from guardtrain.report import markdown, plots
from tests.log.support import (
    HOSTILE,
    USED,
    keep_under_a_hostile_key,
    leak,
    logged,
    read_summary,
    report_json,
    texts,
    write_run,
)
from tests.training import Model, batches, curves, fit, keep_a_block, kinds, load_log

pytestmark = pytest.mark.usefixtures("as_the_first_fit")
RUN = "lightning_logs/version_0"
USERS_LAYOUT = {"Mine": {"losses": ["Multiline", ["loss"]]}}


def layout(folder):
    """The charts that TensorBoard shows, which are those of the last layout, by category."""
    last = Layout.FromString(load_log(folder).Tensors(LAYOUT_TAG)[-1].tensor_proto.string_val[0])
    return {each.title: {chart.title: chart.multiline.tag[0] for chart in each.chart} for each in last.category}


def shown(text):
    """The tags and the text that TensorBoard makes of Markdown."""
    page = markdown_to_safe_html(text)
    return set(re.findall(r"<(\w+)", page)), " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


@pytest.mark.slow
def test_a_leak_has_a_card_a_summary_and_a_chart_with_its_marks():
    guard = MemoryGuard(max_growth="12MiB")
    fit(Model(keep_under_a_hostile_key), guard, steps=80, epoch=20, logger=True)
    assert kinds(guard) == ["growth", "leak"]
    assert f"Held by: model.{HOSTILE}" in shown(texts(RUN, TEXT_TAG)[-1])[1]
    summary = shown(*texts(RUN, SUMMARY_TAG))[1]
    assert summary.startswith(f"Memory leaked: model.{HOSTILE}. The fit finished after step 79.")
    (chart,) = load_log(RUN).Images(CHART_TAG)
    colours = {colour for _, colour in Image.open(io.BytesIO(chart.encoded_image_string)).getcolors(10**6)}
    assert {ImageColor.getrgb(each) for each in (plots.BLUE, plots.RED, plots.ORANGE)} <= colours


@pytest.mark.parametrize(
    ("callback", "verdict"), [(MemoryGuard, "No leak was found"), (MemoryMonitor, "only monitored")]
)
def test_a_healthy_run_has_its_verdict_and_neither_draws_nor_leaves_a_thread(callback, verdict, monkeypatch):
    monkeypatch.setitem(sys.modules, "guardtrain.report.picture", None)  # importing it would raise
    before = set(threading.enumerate())
    fit(Model(), callback(), steps=10, logger=True)
    assert verdict in texts(RUN, SUMMARY_TAG)[0]
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
def test_a_test_does_not_replace_the_cards_of_the_fit():
    model = Model(keep_a_block)
    fit(model, MemoryGuard(max_growth="12MiB"), steps=80, epoch=20, logger=True).test(model, batches(3))
    assert ["Memory leaked" in each for each in texts(RUN, SUMMARY_TAG)] == [True]
    assert "The test finished" in texts(RUN, f"test/{SUMMARY_TAG}")[0]


def test_each_chart_of_the_layout_matches_curves_that_exist():
    fit(Model(), MemoryGuard(), steps=5, logger=True)
    (charts,) = layout(RUN).values()
    matched = {title: sorted(filter(re.compile(pattern).match, curves(RUN))) for title, pattern in charts.items()}
    assert matched == {
        "Host: used (MiB)": [USED],
        "Host: used against limit (MiB)": ["memory/host/limit_mib", USED],
        "Compile: place in the fallback list, and graphs": ["compile/graphs", "compile/rung"],
    }


def test_a_device_gets_its_charts_and_its_own_events():
    events = [leak(30), leak(60, "model.outputs", device="cuda:0")]
    sizes = {"memory/cuda/allocated_mib": 50.0, "memory/cuda/reserved_mib": 80.0, USED: 9.0}
    write_run("log", *events, dense=lambda step: sizes)
    assert "CUDA: allocated against reserved (MiB)" in layout("log")["Memory (guardtrain)"]
    host, device = plots.memory_plots(read_summary("log"), (900, 330))
    assert [[event for _, _, event in plot.marks] for plot in (host, device)] == [events[:1], events[1:]]


def test_marks_point_at_their_step_on_the_curve_and_do_not_cover_each_other():
    write_run("log", *(logged("notice", step, Card("hello")) for step in (0, 50, 50, 50, 51, 100)), steps=range(101))
    (plot,) = plots.memory_plots(read_summary("log"), (400, 190))
    (curve,) = [points for points, colour, _ in plot.lines if colour == plots.BLUE]
    pointers = {points[-1]: points[0] for points, _, _ in plot.lines}
    assert [pointers[spot] for spot, _, _ in plot.marks] == [curve[step] for step in (0, 50, 50, 50, 51, 100)]
    assert len({spot for spot, _, _ in plot.marks}) == 6


@pytest.mark.parametrize("fits", [1, 2])
def test_the_users_own_layout_is_kept_in_a_dirpath_that_they_log_to(fits):
    with SummaryWriter("log") as writer:
        writer.add_custom_scalars(USERS_LAYOUT)
    for _ in range(fits):
        fit(Model(), MemoryGuard(dirpath="log"), steps=2)
    assert list(layout("log")) == ["Mine", "Memory (guardtrain)"]
    assert layout("log")["Mine"] == {"losses": "loss"}


@given(st.text(st.sampled_from("ab _*`\\|<>&#[]()!{}-+~:;'\"/.=1\x1bé"), min_size=1).map(lambda text: f"x{text}y"))
@example(HOSTILE)
@example("[a](http://b) ![a](b) <b>__init__</b> &amp; <http://b>")
def test_any_name_stays_text_in_a_card(name):
    card = Card.of(f"leak in {name}", [("Held by", name), ("Fix", name)])
    tags, text = shown(markdown.event_card(logged("leak", 1, card), shows_rank=False))
    spelled = " ".join(terminal_text(name).split())
    assert text == f"leak at step 1: leak in {spelled} Held by: {spelled} Fix: {spelled}"
    assert tags <= {"p", "strong", "ul", "li", "code"}


def test_a_long_run_keeps_every_peak_with_its_feet_in_a_thirtieth_of_the_points():
    peaks = {step: 900.0 + step % 7 for step in range(DENSE_STEPS, 60_000, 331)}
    write_run("log", steps=range(DENSE_STEPS, 60_000), dense=lambda step: {USED: peaks.get(step, 100.0)})
    used = curves("log")[USED]
    feet = {(step + side, 100.0) for step in list(peaks)[1:] for side in (-1, 1)}
    assert {*peaks.items(), *feet} <= set(used) and len(used) < 1700
    assert used == sorted(used)


@given(st.integers(0, 10**9), st.integers(1, 5000), st.integers(1, 1000), st.randoms(use_true_random=True))
def test_a_curve_is_bounded_and_keeps_its_ends_and_its_peak(first, count, gap, dice):
    curve, points, batch = Curve(1024), [(first + gap * at, dice.random()) for at in range(count)], dice.randint(1, 900)
    for at in range(0, count, batch):
        curve.extend(*zip(*points[at : at + batch], strict=True))
    assert (curve.points[0], curve.points[-1]) == (points[0], points[-1])
    assert curve.peak == max(points, key=lambda point: point[1])
    assert len(curve.points) <= 1026


def test_a_log_at_a_url_is_written_and_reported(tmp_path):
    write_run(f"memory://{tmp_path.name}/run", leak())
    assert report_json(f"memory://{tmp_path.name}")["diagnoses"][0]["holder"] == "model.kept"


def test_a_logger_that_is_closed_in_mid_run_loses_nothing():
    def close_logger(model, output):
        if model.batches_run == 5:
            guard._session._events.log.flush()
            model.logger.experiment.close()

    fit(Model(close_logger), guard := MemoryGuard(), steps=10, logger=True)
    assert [step for step, _ in read_summary(RUN).stages[0].series.curves[USED].points] == list(range(10))
    assert report_json(RUN)["ended"] == "finished"


def test_closing_twice_and_writing_afterwards_do_no_harm():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    log.close()
    log.add_event(leak())
    log.close()
    assert report_json("log")["events"] == []
