"""The examples of the guard itself, and the Python in the README and the manual, as a user would run them."""

import re

import lightning.pytorch as L
import pytest

import guardtrain
from tests.processes import run_forked
from tests.training import ROOT, Model, batches


def test_the_demo_meets_recompiles_and_goes_on_with_dynamic_shapes():
    output = run_forked(ROOT / "examples/demo.py").stdout
    assert "Finished 260 steps on 'aot_eager'" in output
    assert re.search(r"fallback .* with dynamic shapes.* keeps recompiling", output)
    assert "tensorboard --logdir runs" in output


def test_the_plain_loop_names_its_own_variable():
    assert "held by: train.features" in run_forked(ROOT / "examples/plain_loop.py").stdout


def test_the_long_job_is_stopped_and_still_finishes():
    launch = [
        "-m",
        "torch.distributed.run",
        "--start-method=fork",
        "--run-path",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--max-restarts=5",
    ]
    done = run_forked(*launch, ROOT / "examples/long_job.py", "--epochs=3", env={"MASTER_ADDR": "127.0.0.1"})
    assert "MemoryLimitReached" in done.stderr
    assert "finished at step 300" in done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/resuming.md"])
def test_snippets_run(page):
    class Brief(Model):
        validation_step = None

        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    names = {"L": L, "model": Brief(), "loader": batches(3)}
    if "import" not in snippet:
        names |= {name: getattr(guardtrain, name) for name in guardtrain.__all__}
    exec(snippet, names)
    assert names["trainer"].global_step == 3


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
