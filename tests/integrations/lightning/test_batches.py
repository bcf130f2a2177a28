"""No content of a batch's ends a fit, or is changed by the guard's look at it."""

from collections import UserDict, namedtuple

import pytest
import torch

from guardtrain import MemoryGuard
from guardtrain.integrations.lightning.batches import shapes_of
from tests.resume.position.odd_values import ODD_NAMES, odd_value
from tests.training import Model, keep_a_block, make_batch, make_trainer


class TakesExtras(Model):
    """Keeps Lightning itself from looking into the batch, beyond its first tensor."""

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def training_step(self, batch, batch_idx):
        assert list(batch[1]) == [0, 1, 2]
        output = self.net(batch[0])
        self.own.batches_run += 1
        self.each_step(self, output)
        return output.square().mean()


def test_shapes_are_found_in_mappings_and_named_tuples():
    pair = namedtuple("Pair", ["encoded", "label"])
    batch = pair(UserDict(input_ids=torch.ones(2, 5), mask=torch.ones(2, 6)), torch.ones(2))
    assert shapes_of(batch) == [(2, 5), (2, 6), (2,)]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_shapes_are_plain_whatever_else_the_batch_has(name):
    shapes = shapes_of([odd_value(name), torch.ones(7, 2)])
    assert shapes[-1] == (7, 2)
    assert all(type(size) is int for shape in shapes for size in shape)


@pytest.mark.slow
def test_a_leaking_fit_on_a_stream_of_odd_batches_is_diagnosed_and_finishes(as_the_first_fit):
    odd = [odd_value(name) for name in ODD_NAMES]
    stream = ([make_batch(step), iter(range(3)), odd[step % len(odd)]] for step in range(130))
    model, guard = TakesExtras(keep_a_block), MemoryGuard(max_growth="12MiB", resume=True)
    make_trainer(guard, max_epochs=1).fit(model, stream)
    assert model.batches_run == 130
    assert guard.diagnoses[0].holder == "model.kept"
