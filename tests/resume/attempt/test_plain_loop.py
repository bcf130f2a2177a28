"""Entering a `Guard` puts the files back to the checkpoint that the loop has loaded."""

from pathlib import Path

import pytest

from tests.resume.attempt.support import run_script

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_loop_that_clears_its_folder_carries_on_with_its_log():
    script = """
        import signal, torch
        from guardtrain import Guard, latest_checkpoint
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out")
        log = open("out/log", "w")
        model, done = torch.nn.Linear(1, 1), 0
        if path := latest_checkpoint("out"):
            state = torch.load(path)
            model.load_state_dict(state["model"])
            done = state["global_step"]
        def save(path):
            torch.save({"model": model.state_dict(), "global_step": done}, path)
        try:
            with Guard(model, save=save) as guard:
                while done < 4:
                    model.bias.data += 1
                    print(done, file=log)
                    done += 1
                    if done == 2:
                        os.kill(os.getpid(), signal.SIGTERM)
                    guard.step()
        finally:
            print("closed", file=log, flush=True)
    """
    runs = [run_script(script, "--name=loop", "--dirpath=out") for _ in range(2)]
    assert [done.returncode for done in runs] == [143, 0], runs[-1].stderr
    assert Path("out/log").read_text() == "0\n1\n2\n3\nclosed\n" and not list(Path("out").glob("guard-*"))
