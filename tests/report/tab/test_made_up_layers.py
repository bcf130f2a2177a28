import numpy as np
import pytest

from tests.report.tab.made_up_layers import compare


@pytest.mark.slow
def test_no_layer_is_off_by_a_tenth_of_the_peak_unless_it_is_drawn_as_not_known():
    largest, unknown = compare(60)
    assert {job: error for job, error in largest.items() if error > 0.1} == {}
    assert np.mean([*unknown.values()]) < 0.05  # to know nothing would be easy
