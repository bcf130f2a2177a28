"""The tab in TensorBoard's own application, with no server and no browser."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard import default, program
from tensorboard.backend import application
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from werkzeug.test import Client

from guardtrain.log.read import old_logs
from guardtrain.log.write.writers import EventFile, scalars_event
from guardtrain.report.tab.loader import MemoryTabLoader
from tests.log.support import leak, write_run
from tests.processes import run_python
from tests.released.write_stored import STORED


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(old_logs, "_PATIENCE_SECONDS", 600)


def tensorboard(*flags):
    board = program.TensorBoard(plugins=[default.core_plugin.CorePluginLoader(), MemoryTabLoader])
    board.configure(["tensorboard", *map(str, flags)])
    provider = data_provider.MultiplexerDataProvider(plugin_event_multiplexer.EventMultiplexer(), board.flags.logdir)
    return Client(application.TensorBoardWSGIApp(board.flags, [MemoryTabLoader], provider))


def get(client, route):
    response = client.get(route)
    assert response.status_code == 200
    return json.loads(response.data)


@pytest.mark.slow
def test_the_entry_point_loads_without_torch_and_without_any_reader():
    code = """
import json, sys
from importlib.metadata import entry_points
(loader,) = [each.load() for each in entry_points(group="tensorboard_plugins") if each.name == "guardtrain"]
at_start = sorted(name for name in sys.modules if name.startswith("guardtrain"))
from guardtrain.report.tab import catalogue, page, plugin
page.as_module()
print(json.dumps([at_start, sorted({"torch", "lightning"} & set(sys.modules))]))
"""
    assert json.loads(run_python("-c", code).stdout) == [
        ["guardtrain", "guardtrain.report", "guardtrain.report.tab", "guardtrain.report.tab.loader"],
        [],
    ]


def test_it_is_inactive_until_there_is_guard_data():
    EventFile("logs/theirs").write([scalars_event(1.0, 0, {"loss": 1.0})])
    client = tensorboard("--logdir", "logs")
    listing = get(client, "/data/plugins_listing")["guardtrain"]
    assert (listing["tab_name"], listing["enabled"]) == ("Memory", False)
    assert "no guard data in logs" in get(client, "/data/plugin/guardtrain/runs")["problem"]
    shutil.copy(next(STORED.glob("events.*")), "logs")
    assert get(client, "/data/plugins_listing")["guardtrain"]["enabled"]
    assert get(client, "/data/plugin/guardtrain/run")["cells"]["State"] == "stopped"


@pytest.mark.parametrize(("logdir", "told"), [("missing", "does not exist"), ("nope://bucket", "cannot be opened")])
def test_a_bad_logdir_is_told_on_the_page(logdir, told):
    client = tensorboard("--logdir", logdir)
    assert not get(client, "/data/plugins_listing")["guardtrain"]["enabled"]
    assert told in get(client, "/data/plugin/guardtrain/run")["problem"]


def test_it_serves_named_logdirs_under_a_prefix():
    write_run("one/run", leak(), job="a")
    write_run("two", job="b")
    client = tensorboard("--logdir_spec", f"a:one,{Path('two').absolute()}", "--path_prefix", "/board")
    rows = get(client, "/board/data/plugin/guardtrain/runs")["runs"]
    assert [row["cells"]["Run"] for row in rows] == [".", "a/run"]
    view = get(client, f"/board/data/plugin/guardtrain/run?id={rows[1]['id']}&first=nan&last=x")
    assert view["cells"]["Verdict"] == "Memory leaked: model.kept."
    script = client.get("/board/data/plugin/guardtrain/index.js").text
    assert "Chart.js v4" in script and "export function render" in script
