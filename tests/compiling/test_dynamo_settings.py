"""No setting of dynamo's makes the guard end a fit, and the guard hides no error that the user has asked for."""

import contextlib
import logging

import pytest
import torch
from torch._dynamo import config, convert_frame, exc

from guardtrain import MemoryGuard
from guardtrain.torch_internals import compile_errors_survivable
from tests.training import Model, assert_same_weights, fit, leaking_backend

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
FAIL_AT_LIMIT = "fail_on_recompile_limit_hit" if torch.__version__ >= (2, 7) else "fail_on_cache_limit_hit"
STRICT = {
    "no recompilation": ({"error_on_recompile": True}, exc.RecompileError),
    "no second graph": ({FAIL_AT_LIMIT: True, "cache_size_limit": 1}, exc.FailOnRecompileLimitHit),
}


def compiled_by_user(each_step=None, backend="eager"):
    model = Model(each_step)
    model.net = torch.compile(model.net, backend=backend, dynamic=False)
    return model


def compile_something_new(model, output):
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item() == 2


def call_with_another_shape(model, output):
    model.net(torch.ones(3, 16))


def test_the_user_may_compile_during_a_fit_that_fails_at_the_recompile_limit():
    model, plain = compiled_by_user(compile_something_new), compiled_by_user()
    with config.patch({FAIL_AT_LIMIT: True}):
        fit(model, MemoryGuard(), steps=3)
        fit(plain, steps=3)
    assert_same_weights(model, plain)


def test_settings_that_are_made_during_the_fit_clash_with_nothing_and_outlast_it():
    def set_and_compile(model, output):
        assert not config.suppress_errors
        with config.patch({FAIL_AT_LIMIT: True}):
            compile_something_new(model, output)
        config.suppress_errors = model.batches_run == 3

    with config.patch(suppress_errors=False):
        fit(compiled_by_user(set_and_compile), MemoryGuard(), steps=3)
        assert config.suppress_errors


@pytest.mark.parametrize(
    "settings", [*(settings for settings, _ in STRICT.values()), {FAIL_AT_LIMIT: True, "suppress_errors": True}]
)
def test_the_guards_own_compiling_survives_strict_settings(settings):
    model, plain, guard = Model(call_with_another_shape), Model(), MemoryGuard(compile="aot_eager")
    with config.patch(settings):
        fit(model, guard, steps=3)
        assert {name: getattr(config, name) for name in settings} == settings
    fit(plain, steps=3)
    assert guard.rung == "aot_eager"
    assert_same_weights(model, plain, 1e-6)


@pytest.mark.parametrize("name", STRICT)
def test_an_error_that_the_user_asks_for_is_raised(name):
    settings, error = STRICT[name]
    with config.patch(settings):
        with pytest.raises(error):
            fit(compiled_by_user(call_with_another_shape), MemoryGuard(), steps=3)
        with pytest.raises(error):
            fit(Model(call_with_another_shape), MemoryGuard(compile="aot_eager", fallback=[]), steps=3)


@pytest.mark.long
@pytest.mark.parametrize("name", STRICT)
def test_a_step_down_is_no_recompilation_of_the_users(name):
    model, guard = compiled_by_user(backend=leaking_backend()), MemoryGuard(max_growth="12MiB")
    with config.patch(STRICT[name][0]):
        fit(model, guard, steps=130)
    assert (model.batches_run, guard.rung) == (130, "aot_eager")


@pytest.mark.long
@pytest.mark.parametrize("stance", [{"stance": "fail_on_recompile"}, {"skip_guard_eval_unsafe": True}])
def test_a_step_down_works_under_a_stance_that_is_set_after_the_warm_up(stance):
    def end_warm_up(model, output):
        if model.batches_run == 3:
            stances.push(torch.compiler.set_stance(**stance))

    model = Model(end_warm_up)
    guard = MemoryGuard(compile={"backend": leaking_backend()}, fallback="aot_eager", max_growth="12MiB")
    with contextlib.ExitStack() as stances:
        fit(model, guard, steps=130)
    assert (model.batches_run, guard.rung) == (130, "aot_eager")


def test_overlapping_runs_keep_dynamo_patched_until_the_last_has_ended():
    def patches():
        return convert_frame.ConvertFrame.__call__, list(logging.getLogger(convert_frame.__name__).filters)

    before = patches()
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        for run in (first, second):
            run.enter_context(compile_errors_survivable(backward_too=False, has_intervened=lambda: False))
        during = patches()
        first.close()
        assert patches() == during != before
    assert patches() == before
