"""The records of unfinished fits."""

import pytest

from guardtrain import fits


@pytest.mark.parametrize("scheme", ["", "memory://", "filecache::memory://"])
def test_a_record_is_written_replaced_and_removed(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/saved"
    record = fits.FitRecord(fits.Identity("command", "model", "settings", 0, None, None, None, None))
    for _ in range(2):
        fits.write(folder, record)
    assert [each.name for each in fits.records(folder)] == [record.name]
    fits.remove(folder, record.name)
    assert not list(fits.records(folder))
