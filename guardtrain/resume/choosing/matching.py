"""Telling which of a job's records is this very fit's. It reads no file but the user's source."""

from collections.abc import Sequence
from typing import NamedTuple

from guardtrain.resume.identity import COMMAND, ChangedValue, Identity
from guardtrain.resume.ledger import Earlier
from guardtrain.resume.records import FitRecord


class Start(NamedTuple):
    """A fit that is starting, and its place among its job's fits."""

    identity: Identity
    earlier: Earlier
    process: str
    run: str | None = None

    @property
    def order(self) -> int:
        """The number of the job's fits that came before this one."""
        return self.earlier.number

    @property
    def repeat(self) -> int:
        """The number of earlier fits with the same values. A fit that is not known may have had them."""
        unknown = self.earlier.number - len(self.earlier.starts)
        same = [earlier for earlier in self.earlier.starts if earlier.values == self.identity.values]
        return unknown + len(same)


def own_record(start: Start, records: Sequence[FitRecord]) -> FitRecord | None:
    """Pick this fit's among the records of its own job.

    A record with the same values comes first, so that a script may skip the fits that it has finished. Otherwise the
    job was edited, or its script gives some value anew on each start, and the order of the fits tells.
    """
    records = [record for record in records if not has_been_passed(start, record)]
    same = [record for record in records if _has_same_values(start, record)]
    if same:
        return max(same, key=lambda record: record.written)
    in_place = [record for record in records if _may_be_edited_self(start, record)]
    return in_place[0] if len(in_place) == 1 else None


def has_been_passed(start: Start, record: FitRecord) -> bool:
    """Tell whether an earlier fit of this start was like the record in something in which this fit is not.

    The script has then skipped some fits, so that their order says nothing, and the record is that earlier fit's.
    """
    if record.identity is None:
        return False
    recorded = _marks(record.identity)
    unlike = recorded - _marks(start.identity)
    return any(unlike & _marks(earlier) for earlier in start.earlier.starts)


def _marks(identity: Identity) -> set[tuple[str, str]]:
    return {*identity.values.items(), *identity.variables.items()}


def _has_same_values(start: Start, record: FitRecord) -> bool:
    if record.identity is None:
        return False
    return record.identity.values == start.identity.values and record.repeat == start.repeat


def differences(start: Start, record: FitRecord) -> list[ChangedValue]:
    """List all that differs between this start and the record's."""
    before = record.identity
    if before is None:
        return [ChangedValue("the release of guardtrain")]
    identity = start.identity
    return [*identity.changed_values(before), *before.edited_files(), *identity.changed_optimizers(before)]


def _may_be_edited_self(start: Start, record: FitRecord) -> bool:
    """Tell whether the record may be this fit's although its values differ, since it has this fit's place."""
    if record.order != start.order:
        return False
    if record.identity is None:
        return True
    if record.process == start.process:
        return False  # the script has caught that fit's error, and gone on to another
    values = record.identity.values
    is_of_this_run = start.run is not None and record.run == start.run
    if is_of_this_run and values.get(COMMAND) != start.identity.values.get(COMMAND):
        return False  # the command runs several scripts side by side
    return len(start.earlier.starts) == start.order  # or it cannot be told whether the script has skipped any
