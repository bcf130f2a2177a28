"""What the guard can do about memory without leaving the process, apart from a change of rung.

A *release* gives memory back. `release.py` applies the one that a finding names, and a new release is a function and
a row in `RELEASES`. `ddp_stand_in.py` lets one rank of several skip a batch. policy/remedies decides when to act.
"""

from collections.abc import Callable

from guardtrain.policy.actions import Release
from guardtrain.remedies import collect, trim

# The key is the name that a finding asks for, and that its event shows. A release is repeated while it helps.
RELEASES: dict[str, Callable[[Release], None]] = {
    trim.NAME: trim.apply,
    collect.YOUNG: collect.young,
    collect.ALL: collect.everything,
}
