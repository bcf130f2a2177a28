"""The records of unfinished fits."""

import pytest

from guardtrain.resume import records


@pytest.mark.parametrize("scheme", ["", "memory://", "filecache::memory://"])
def test_a_record_is_written_replaced_and_removed(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/saved"
    record = records.FitRecord(records.Identity("command", "model", "settings", 0, None, None, None, None))
    for _ in range(2):
        records.write(folder, record)
    assert [each.name for each in records.records(folder)] == [record.name]
    records.remove(folder, record.name)
    assert not list(records.records(folder))
