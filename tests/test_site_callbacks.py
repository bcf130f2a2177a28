"""The callbacks in callbacks/, against a fake `scontrol` and a webhook on loopback."""

import ast
import json
import os
import runpy
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import guardtrain
from guardtrain import Event, MemoryGuard, MemoryLimitReached
from tests.log.support import leak
from tests.training import MIB, ROOT, Model, block, fit, keep_a_block, kinds, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")
SITE = {name: value for path in (ROOT / "callbacks").glob("*.py") for name, value in runpy.run_path(str(path)).items()}
STOP = Event("stop", 9, 0, "stopped", checkpoint="last.ckpt")


def run_to_a_stop(on_event):
    fit(Model(), steps=1)
    guard = MemoryGuard(
        max_growth="12MiB", host_limit=used_now() + 80 * MIB, spill=False, dirpath="saved", on_event=on_event
    )
    with pytest.raises(MemoryLimitReached):
        fit(Model(keep_a_block), guard, steps=1000, epoch=20)
    return guard


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """The only `scontrol` on PATH. It notes its arguments, and the checkpoints that exist by then."""
    path = tmp_path / "bin/scontrol"
    path.parent.mkdir()
    path.write_text('#!/bin/sh\necho "$#:$*" saved/*.ckpt >> calls.txt\n')
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent))
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    return path


@pytest.fixture
def webhook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.may_answer.wait()
            if server.status:
                self.send_response(server.status)
                self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status, server.may_answer = [], 200, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/secret"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.status = None
        server.may_answer.set()
        server.shutdown()


def test_they_use_public_names_only():
    for path in (ROOT / "callbacks").glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        (ours,) = [node for node in nodes if isinstance(node, ast.ImportFrom) and "guardtrain" in node.module]
        assert ours.module == "guardtrain" and {each.name for each in ours.names} <= set(guardtrain.__all__)


@pytest.mark.slow
def test_a_stop_requeues_the_job_once_its_checkpoint_exists(scontrol):
    guard = run_to_a_stop(SITE["RequeueOnStop"]())
    (call,) = Path("calls.txt").read_text().splitlines()
    assert call.startswith("2:requeue 4711 ") and call.endswith(os.path.relpath(guard.events[-1].checkpoint))


@pytest.mark.slow
def test_a_task_of_an_array_requeues_itself_alone(scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "4711")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    SITE["RequeueOnStop"]()(STOP)
    assert Path("calls.txt").read_text().startswith("2:requeue 4711_0 ")


@pytest.mark.parametrize(
    ("event", "environment"),
    [
        (replace(STOP, rank=1), {}),
        (replace(STOP, checkpoint=None), {}),
        (STOP, {"SLURM_JOB_ID": ""}),
        (STOP, {"SLURM_RESTART_COUNT": "10"}),
    ],
)
def test_no_requeue_where_it_would_not_help(scontrol, event, environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    SITE["RequeueOnStop"]()(event)
    assert not Path("calls.txt").exists()


@pytest.mark.slow
def test_a_refused_requeue_is_a_warning_with_slurms_reason(scontrol, caplog):
    scontrol.write_text("#!/bin/sh\necho 'Requested operation is disabled' >&2\nexit 1\n")
    SITE["RequeueOnStop"]()(STOP)
    assert "4711 could not be requeued: Requested operation is disabled" in caplog.text


@pytest.mark.slow
def test_the_leak_and_the_stop_are_posted(webhook):
    run_to_a_stop(SITE["WebhookAlert"](webhook.url))
    assert [post["event"]["kind"] for post in webhook.posts] == ["leak", "stop"]
    assert "model.kept" in webhook.posts[0]["text"]


def test_a_post_mentions_nobody_and_a_stop_is_posted_by_one_rank(webhook):
    alert = SITE["WebhookAlert"](webhook.url)
    alert(leak(holder="```<!channel>", rank=1))
    alert(replace(STOP, rank=1))
    (post,) = webhook.posts
    assert "<" not in post["text"] and post["text"].count("```") == 2
    assert post["event"]["diagnosis"]["holder"] == "```<!channel>"


@pytest.mark.parametrize("fault", ["error", "silence"])
def test_a_failing_webhook_is_a_warning_without_its_secret(webhook, fault, caplog):
    webhook.status = 500
    if fault == "silence":
        webhook.may_answer.clear()
    SITE["WebhookAlert"](webhook.url, timeout_seconds=0.2 if fault == "silence" else 60)(STOP)
    assert f"not posted: {500 if fault == 'error' else 'TimeoutError'}" in caplog.text and "secret" not in caplog.text


def test_a_url_that_is_none_is_refused():
    with pytest.raises(ValueError, match="must start with https://"):
        SITE["WebhookAlert"]("hooks/secret")


@pytest.mark.slow
@pytest.mark.parametrize("attribute", ["kept", "kept_too"])
def test_only_the_cache_that_grows_is_emptied_and_it_stays_bounded(attribute):
    lengths = []

    def each_step(model, output):
        model.kept.append(block(0.5))
        lengths.append(len(model.kept))

    model, guard = Model(each_step), MemoryGuard(max_growth="12MiB")
    model.kept_too = [1]
    fit(model, guard, SITE["EmptyCacheOnGrowth"](guard, attribute), steps=250, epoch=20)
    assert model.kept_too == [1] and "growth" in kinds(guard)
    assert max(lengths) < 100 if attribute == "kept" else max(lengths) == 250
