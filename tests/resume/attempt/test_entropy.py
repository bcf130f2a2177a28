"""Each attempt starts with the first one's random state, and nothing else becomes predictable."""

import sys

import pytest

from tests.resume.attempt.support import run_script

pytestmark = pytest.mark.slow


def rows_of(done):
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]


def test_unseeded_generators_repeat_in_a_job_and_secrets_do_not():
    script = """
        import random, secrets, tempfile, uuid
        import numpy as np
        same = [random.random(), random.Random().random(), random.Random().random(), hash("text")]
        same += [np.random.rand(), np.random.default_rng().random(), np.random.RandomState().rand()]
        print(*same)
        print(secrets.token_hex(), uuid.uuid4(), tempfile.mktemp(), random.SystemRandom().random(), flush=True)
        if os.fork() == 0:
            print(random.random(), random.Random().random(), np.random.default_rng().random(), flush=True)
            os._exit(0)
        os.wait()
        fit(stops=(2,))
    """
    same, secret, forked, *again = rows_of(run_script(script))
    assert again[0] == same and len(set(same)) == len(same)
    assert not {*secret, *forked} & {*again[1], *again[2]}
    assert not set(same) & set(rows_of(run_script(script))[0])


def test_helpers_with_one_command_have_their_own_streams_and_those_of_a_step_are_left_alone():
    rows = rows_of(
        run_script("""
            import subprocess
            def draws(count):
                command = [sys.executable, "-c", "import random; print(random.random())"]
                helpers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
                return [helper.communicate()[0].strip() for helper in helpers]
            print(*draws(3))
            fit(lambda at: print(*draws(1)), steps=2, stops=(1,))
        """)
    )
    assert rows[0] == rows[2] and len(set(rows[0])) == 3 and rows[1] != rows[3]


def test_the_start_up_code_runs_the_hidden_sitecustomize_and_imports_no_library():
    code = "import gc, sys; print(gc.get_threshold()[0], {'torch', 'numpy', 'psutil', 'shutil'} & set(sys.modules))"
    assert rows_of(run_script("", command=[sys.executable, "-c", code])) == [["50000", "set()"]]


@pytest.mark.long
def test_torch_starts_alike_and_looks_unseeded_and_its_saves_are_seen():
    first, second = rows_of(
        run_script("""
            import torch
            print(torch.rand(1).item(), torch.initial_seed() >= 2**32)
            torch.save(-1, "best.pt")
            fit(lambda at: at == 0 and torch.save(at, "best.pt"), stops=(2,))
            assert torch.load("best.pt") == 0
        """)
    )
    assert first == second and first[1] == "True"
