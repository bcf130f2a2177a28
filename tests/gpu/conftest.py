import contextlib
import gc
import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def compile_workers():
    """Inductor's pool dies if its folder is deleted while it starts, as the folder of a test that passes is."""
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.wait_pool_ready()


@pytest.fixture
def card(as_the_first_fit):
    from tests.gpu.card import Card

    sys.last_value = sys.last_traceback = None  # or a test that failed would keep the card full for the next
    gc.unfreeze()
    with contextlib.closing(Card()) as card:
        yield card
