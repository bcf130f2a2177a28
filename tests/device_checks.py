"""Checks of the whole guard on a device. tests/sensing/test_device.py simulates it; tests/gpu runs on hardware.

A subclass gives the `card` fixture: `options` for the Trainer, `block(mib)`, `fill(share, cached=False)`,
`record_graph(mib)` and `take_from_driver(mib)`.
"""

import ctypes
import pickle
from pathlib import Path

import pytest
import torch

from guardtrain import MemoryGuard, MemoryLimitReached, torch_internals
from tests.compiling.test_parts import Backend, Distilled, compile_by_hand
from tests.report.tab.support import lines_of, view_of
from tests.training import MIB, Model, curves, fit, kinds, leaking_backend


def leaks_on(card):
    return Model(lambda model, output: model.kept.append(card.block(2)))


@pytest.mark.usefixtures("as_the_first_fit")
class DeviceChecks:
    def test_a_leak_is_named_and_logged(self, card):
        guard = MemoryGuard(dirpath="log")
        fit(leaks_on(card), guard, steps=120, **card.options)
        (top,) = guard.diagnoses
        assert (top.cause, top.device, top.holder) == ("retained_tensors", "cuda:0", "model.kept")
        assert top.bytes_per_step == pytest.approx(2 * MIB, rel=0.1)
        logged = curves("log")
        assert len(logged["memory/cuda/allocated_mib"]) == 120
        assert all(logged[f"memory/cuda/{name}_mib"][-1][1] > 100 for name in ("reserved", "peak", "other", "limit"))

    def test_the_stack_has_the_holder_and_adds_up(self, card):
        fit(leaks_on(card), MemoryGuard(dirpath="log"), steps=120, **card.options)
        view, logged = view_of("log"), curves("log")
        layers = {name: layer[119] for name, layer in lines_of(view, "cuda stack").items()}
        in_all = sum(logged[f"memory/cuda/{name}_mib"][-1][1] for name in ("reserved", "other"))
        assert (layers["model.kept"], sum(layers.values())) == pytest.approx((240, in_all), rel=0.02)
        assert [each["key"] for each in view["charts"] if each.get("forecast")] == ["cuda"]

    @pytest.mark.parametrize("user_records", [False, True])
    def test_with_no_holder_the_history_gives_the_line_unless_it_is_the_users(self, card, user_records):
        def loses(model, output):
            lost = card.block(2)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost))  # as a faulty extension does
            model.kept.append(id(lost))

        model, guard = Model(loses), MemoryGuard()
        torch.cuda.memory._record_memory_history("state" if user_records else None)
        fit(model, guard, steps=160, **card.options)
        assert torch_internals.is_recording_allocations() == user_records
        torch.cuda.memory._record_memory_history(None)
        for address in model.kept:
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
        (top,) = guard.diagnoses
        assert (top.cause, top.holder) == ("retained_tensors", None)
        assert (top.path is None) == user_records

    def test_a_leak_outside_the_allocator_is_native(self, card):
        guard = MemoryGuard()
        fit(Model(lambda model, _: card.take_from_driver(2)), guard, steps=600, **card.options)
        assert [(each.cause, each.device) for each in guard.diagnoses] == [("native", "cuda:0")]
        assert guard.diagnoses[0].bytes_per_step == pytest.approx(2 * MIB, rel=0.3)

    def test_the_users_peak_counter_is_left_alone(self, card):
        card.block(300)
        fit(Model(), MemoryGuard(), steps=20, **card.options)
        assert torch.cuda.memory_stats_as_nested_dict(0)["allocated_bytes"]["all"]["peak"] >= 300 * MIB

    def test_a_cache_that_fills_the_card_is_healthy(self, card):
        guard = MemoryGuard()
        fit(
            Model(lambda model, _: card.fill(0.1 + model.global_step / 115, cached=True)),
            guard,
            steps=100,
            **card.options,
        )
        assert guard.events == []

    def test_a_run_that_sits_flat_on_a_full_card_is_healthy(self, card):
        guard, ballast = MemoryGuard(), card.fill(0.98)
        fit(Model(), guard, steps=100, **card.options)
        assert guard.events == []
        del ballast

    def test_growth_in_compiled_code_falls_back(self, card):
        kept = []
        backend = leaking_backend(leak=lambda: kept.append(card.block(2)))
        guard = MemoryGuard(compile={"backend": backend}, fallback=["aot_eager", "eager"], max_growth="64MiB")
        fit(Model(), guard, steps=160, **card.options)
        assert (guard.rung, guard.diagnoses[0].cause, guard.diagnoses[0].device) == ("aot_eager", "compile", "cuda:0")

    @pytest.mark.parametrize("max_growth", ["32MiB", "256MiB", "2%"])
    def test_the_first_step_down_comes_before_a_quarter_more_than_max_growth(self, card, max_growth):
        kept, mib = [], card.total / MIB / 50 if "%" in max_growth else int(max_growth.removesuffix("MiB"))
        backend = leaking_backend(leak=lambda: kept.append(card.block(mib / 128)))
        guard = MemoryGuard(compile={"backend": backend}, fallback="eager", max_growth=max_growth)
        fit(Model(), guard, steps=160, **card.options)
        assert 110 <= next(each.step for each in guard.events if each.kind == "fallback") < 159

    def test_only_the_part_that_leaks_steps_down(self, card):
        kept, model, guard = [], Distilled(), MemoryGuard(max_growth="32MiB")
        compile_by_hand(model, Backend("encoder", leak=lambda mib: kept.append(card.block(mib))))
        fit(model, guard, steps=120, **card.options)
        assert guard.rungs == {"teacher": "user", "encoder": "aot_eager", "decoder": "user"}
        assert kinds(guard) == ["growth", "fallback", "leak"]

    def test_a_leak_beside_a_graphs_pool_is_stopped_before_it_runs_out(self, card):
        def leaks(model, output):
            if not model.global_step:
                card.record_graph(card.total / MIB / 4)
            model.kept.append(card.block(card.total / MIB / 205))

        model, guard = Model(leaks), MemoryGuard()
        with pytest.raises(MemoryLimitReached, match=r"model\.kept"):
            fit(model, guard, steps=1000, **card.options)
        assert "oom" not in kinds(guard) and len(model.kept) > 115

    def test_a_card_with_no_room_for_eager_stays_compiled_and_is_stopped(self, card):
        kept, ballast = [], card.fill(0.95)
        backend = leaking_backend(leak=lambda: kept.append(card.block(card.total / MIB / 4000)))
        model, guard = Model(), MemoryGuard(compile={"backend": backend}, fallback="eager", max_growth="32MiB")
        with pytest.raises(MemoryLimitReached, match="cuda:0 memory") as caught:
            fit(model, guard, steps=1000, **card.options)
        assert "fallback" not in kinds(guard) and "checkpoint" in kinds(guard)
        assert any("no room for eager" in event.message for event in guard.events)
        assert len(kept) == model.batches_run
        assert Path(caught.value.checkpoint).exists()
        del ballast

    def test_device_limit_bounds_the_peak_and_what_lies_outside_the_allocator(self, card):
        free, total = torch.cuda.mem_get_info(0)
        in_use = total - free - torch.cuda.memory_reserved(0) + torch.cuda.memory_allocated(0)
        model = Model(lambda model, output: (model.kept.append(card.block(2)), card.block(100)))
        with pytest.raises(MemoryLimitReached, match="device_limit"):
            fit(model, MemoryGuard(device_limit=in_use + 600 * MIB), steps=1000, **card.options)
        assert 100 < len(model.kept) <= 250

    def test_a_validations_peak_past_device_limit_is_seen_at_the_next_step(self, card):
        free, total = torch.cuda.mem_get_info(0)
        in_use = total - free - torch.cuda.memory_reserved(0) + torch.cuda.memory_allocated(0)
        model, guard = Model(), MemoryGuard(device_limit=in_use + 600 * MIB)
        model.on_validation_start = lambda: model.global_step and card.block(800)
        with pytest.raises(MemoryLimitReached, match=r"after step 40: .*device_limit"):
            fit(model, guard, steps=100, epoch=40, validation=1, **card.options)

    def test_a_failed_allocation_leaves_a_snapshot(self, card):
        guard = MemoryGuard()
        with pytest.raises(torch.OutOfMemoryError):
            fit(
                Model(lambda model, _: model.global_step == 5 and card.block(2 * card.total / MIB)),
                guard,
                **card.options,
            )
        assert kinds(guard) == ["oom"] and torch.load(guard.events[0].checkpoint)["global_step"] == 5
        assert "cuda:0 memory ran out: one oversized batch" in guard.events[0].message
        (snapshot,) = Path("guardtrain").glob("oom-*.pickle")
        assert "segments" in pickle.loads(snapshot.read_bytes())
