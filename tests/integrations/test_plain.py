import gc

import lightning as L
import pytest
import torch
from torch import nn

from guardtrain import Guard, MemoryLimitReached, latest_checkpoint
from tests.training import MIB, block, curves, kinds, leaking_backend, make_batch, used_now

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


def train(model, guard, steps, *, keeps=0.0, clears=False, epoch=20, backward=torch.Tensor.backward):
    optimizer, history = torch.optim.Adam(model.parameters()), []
    with guard:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            backward(model(make_batch(step)).square().mean())
            optimizer.step()
            history.append(block(keeps))
            guard.step()
            if step % epoch == 0:
                if clears:
                    history.clear()
                guard.epoch_end()
    return guard


def make_model():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh())


def test_a_holder_among_the_loops_own_variables_is_named_and_logged():
    guard = train(model := make_model(), Guard(model, max_growth="12MiB"), 120, keeps=0.5)
    assert (kinds(guard), guard.diagnoses[0].holder) == (["growth", "leak"], "train.history")
    assert guard.diagnoses[0].location.endswith(" in train")
    assert [step for step, _ in curves("guardtrain")["memory/host/used_mib"]] == list(range(120))


def test_what_each_epoch_clears_is_no_leak():
    model = make_model()
    assert "leak" not in kinds(train(model, Guard(model, max_growth="12MiB"), 120, keeps=1, clears=True))


def test_a_clearing_whose_period_is_in_the_loop_is_a_bound_from_the_first_epoch():
    model = make_model()
    guard = train(model, Guard(model, max_growth="12MiB"), 300, keeps=0.5, clears=True, epoch=100)
    assert kinds(guard) == ["growth"]


def test_what_the_loop_clears_beside_epoch_end_may_be_too_big_in_a_first_epoch_of_unknown_length():
    history = []
    options = {"host_limit": used_now() + 60 * MIB, "on_limit": "warn", "total_steps": 450}
    with Guard(make_model(), max_growth="12MiB", **options) as guard:
        for _ in range(3):
            for _ in range(150):
                history.append(block(0.5))
                guard.step()
            history.clear()
            guard.epoch_end()
    (card,) = [event for event in guard.events if "too big" in event.message]
    assert "leak" not in kinds(guard) and "is not known" in card.message


def test_an_epoch_end_that_is_only_written_does_not_hold_back_a_leak(timer=None):
    history = []
    with Guard(make_model(), max_growth="12MiB") as guard:
        for _ in range(200):
            history.append(block(0.5))
            guard.step()
            if timer is not None:
                timer.epoch_end()
    assert kinds(guard) == ["growth", "leak"]
    assert guard.events[1].step < 60


def test_an_epoch_end_that_comes_unannounced_withdraws_the_leak():
    history = []
    with Guard(make_model(), max_growth="12MiB") as guard:
        end_epoch = lambda: (history.clear(), guard.epoch_end())  # noqa: E731
        for step in range(1, 200):
            history.append(block(0.5))
            guard.step()
            if step == 100:
                end_epoch()
    assert kinds(guard) == ["growth", "leak", "notice"]
    assert "ended with its epoch" in guard.events[-1].message


def test_fabrics_wrapper_is_left_out_of_the_holder():
    inner = make_model()
    inner.seen = []
    inner.register_forward_hook(lambda module, *_: module.seen.append(block(0.5)))
    fabric = L.Fabric(accelerator="cpu")
    guard = train(model := fabric.setup(inner), Guard(model, max_growth="12MiB"), 80, backward=fabric.backward)
    assert guard.diagnoses[0].holder == "model.seen"


def test_a_restart_that_stops_sooner_still_has_the_latest_checkpoint():
    model = make_model()
    for room in (100, 50):
        guard = Guard(model, spill=False, host_limit=used_now() + room * MIB, save=lambda path: torch.save({}, path))
        with pytest.raises(MemoryLimitReached) as caught:
            train(model, guard, 1000, keeps=1)
        assert latest_checkpoint("guardtrain") == caught.value.checkpoint
        del caught
        gc.collect()


@pytest.mark.parametrize("in_fabric", [False, True])
def test_it_falls_back(in_fabric):
    fabric, calls = L.Fabric(accelerator="cpu"), []
    model = fabric.setup(make_model()) if in_fabric else make_model()
    backend = leaking_backend(leak=lambda: calls.append(block(0.5)))
    guard = Guard(model, compile={"backend": backend}, fallback="aot_eager", max_growth="12MiB")
    train(model, guard, 150, backward=fabric.backward if in_fabric else torch.Tensor.backward)
    assert (guard.rung, guard.diagnoses[0].cause) == ("aot_eager", "compile")
    assert "forward" not in vars(model)


def test_it_saves_and_stops_unless_the_loop_will_finish():
    model = make_model()
    options = {
        "spill": False,
        "host_limit": used_now() + 100 * MIB,
        "save": lambda path: torch.save(model.state_dict(), path),
    }
    assert "stop" not in kinds(train(model, Guard(model, total_steps=90, **options), 90, keeps=1))
    with pytest.raises(MemoryLimitReached, match=r"train\.history") as caught:
        train(model, Guard(model, **options), 1000, keeps=1)
    assert latest_checkpoint("guardtrain") == caught.value.checkpoint
    torch.testing.assert_close(torch.load(caught.value.checkpoint), model.state_dict())


def test_misuse_is_refused_with_the_fix():
    for arguments, words in [({"save": "x.pt"}, "takes a path"), ({"total_steps": 0}, "positive integer")]:
        with pytest.raises(ValueError, match=words):
            Guard(make_model(), **arguments)
    with pytest.raises(ValueError, match=r"nn\.Module"):
        Guard(None)
    with pytest.raises(RuntimeError, match="with Guard"):
        Guard(make_model()).step()
