"""What the guard can do about a growth. A new release is a file here and a row in `RELEASES`."""

from collections.abc import Callable

from guardtrain.policy.actions import Release
from guardtrain.remedies import collect, trim

# By the name that a finding asks for, and that its event shows. Each is repeated for as long as it gives memory back.
RELEASES: dict[str, Callable[[Release], None]] = {
    trim.NAME: trim.apply,
    collect.YOUNG: collect.young,
    collect.ALL: collect.everything,
}
