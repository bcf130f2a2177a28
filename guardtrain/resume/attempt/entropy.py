"""Giving a process the random state with which it started in the job's first attempt.

The global generators are seeded, and a generator that is made without a seed gets the next number of one stream. What
is meant to be unique or secret stays so: `os.urandom`, `secrets`, `uuid` and `tempfile` are not touched.
"""

import functools
import os
import random
import sys
import threading
from types import FrameType
from typing import Any

from guardtrain.common.user_code import is_user_file
from guardtrain.resume.attempt.callers import module_of
from guardtrain.resume.attempt.hooks import after_import
from guardtrain.resume.attempt.setting import digest

_DIGEST_BITS = 256
_LOOKS_UNSEEDED = 1 << 63  # A fit's identity takes a torch seed of 32 bits for one that the script has set.
_WANT_REAL_ENTROPY = ("tempfile", "guardtrain")


class Entropy:
    """The stream of seeds of one process. A forked child gets none of them, or all children would draw alike.

    Attributes:
        count: How many generators it has seeded.
    """

    def __init__(self, job_seed: str, process_name: str) -> None:
        self.count = 0
        self._key = (job_seed, process_name)
        self._pid = os.getpid()

    def install(self) -> None:
        """Seed Python's generator now, and NumPy's and torch's as the script imports them."""
        self._seed_python()
        after_import("numpy.random", self._seed_numpy)
        after_import("torch", self._seed_torch)

    def _seed_python(self) -> None:
        usual = random.Random.seed

        @functools.wraps(usual)
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:
                a = self._draw(_DIGEST_BITS)
            usual(generator, a, version)

        random.seed(self._number("random", _DIGEST_BITS))
        random.Random.seed = seed  # type: ignore[assignment]
        # The module's function is a method that was bound before the class was changed.
        random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]

    def _seed_numpy(self, numpy_random: Any) -> None:
        if os.getpid() != self._pid:
            return
        usual = numpy_random.bit_generator.randbits

        def randbits(bits: int) -> Any:
            drawn = self._draw(bits)
            return usual(bits) if drawn is None else drawn

        numpy_random.seed([self._number(("numpy", word), 32) for word in range(4)])
        numpy_random.bit_generator.randbits = randbits

    def _seed_torch(self, torch: Any) -> None:
        if os.getpid() == self._pid:
            torch.manual_seed(self._number("torch", 64) | _LOOKS_UNSEEDED)

    def _draw(self, bits: int) -> int | None:
        """Return a seed for a new generator, or None if it is to have real entropy."""
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return None
        frame: FrameType | None = sys._getframe(1).f_back
        is_direct = True  # So far, only NumPy and Python's own library lie between the caller and the generator.
        while frame is not None and not is_user_file(frame.f_code.co_filename):
            package = module_of(frame).partition(".")[0]
            if is_direct and package in _WANT_REAL_ENTROPY:
                return None
            if frame.f_code.co_name == "<module>" and module_of(frame) != "__main__":
                # A library may be imported at another moment in a restart, so it must not move the count.
                return self._number((module_of(frame), frame.f_lineno), bits)
            is_direct = is_direct and (package == "numpy" or package in sys.stdlib_module_names)
            frame = frame.f_back
        self.count += 1
        return self._number(self.count, bits)

    def _number(self, purpose: object, bits: int) -> int:
        """Return a number of so many bits that follows from the job, the process and the purpose."""
        blocks = range(bits // _DIGEST_BITS + 1)
        digits = "".join(digest(self._key, purpose, block) for block in blocks)
        return int(digits, 16) % (1 << bits)
