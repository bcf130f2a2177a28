import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardtrain.common.sizes import MIB
from tests.installed import need_library
from tests.processes import run_python
from tests.spill import twins

pytestmark = pytest.mark.slow


@pytest.mark.long
@pytest.mark.usefixtures("as_the_first_fit")
def test_a_spilled_world_never_differs_from_its_twin():
    moved = []

    @settings(max_examples=10)
    @given(st.integers(0, 2**32))
    def live(seed):
        moved.append(twins.live(seed))

    live()
    assert sum(moved) > 30 * MIB


@pytest.mark.long
@pytest.mark.parametrize("malloc", ["jemalloc", "tcmalloc_minimal"])
def test_nor_under_another_malloc(malloc):
    library = need_library(malloc)
    name, moved = run_python("-m", "tests.spill.twins", 0, 8, env={"LD_PRELOAD": library}).stdout.split()
    assert malloc.startswith(name)
    assert int(moved) > 30 * MIB
