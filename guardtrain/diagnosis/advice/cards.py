"""Putting a finding into a public `Diagnosis`, and into the rows of a card."""

import math

from guardtrain.common.cards import Rows
from guardtrain.diagnosis import advice
from guardtrain.diagnosis.advice import hops, kept, native_calls
from guardtrain.events import Diagnosis
from guardtrain.policy.findings import Finding
from guardtrain.policy.reports import Account
from guardtrain.sensing import resources


def diagnosis_of(account: Account) -> Diagnosis:
    """Return the public form of the controller's account of a finding."""
    finding = account.finding
    rate_in_bytes = 0.0 if resources.BY_NAME[account.resource].is_count else finding.rate
    return make_diagnosis(
        finding,
        account.reading.device,
        bytes_per_step=float(finding.bytes_per_step or rate_in_bytes),
        steps_left=int(account.steps_left) if math.isfinite(account.steps_left) else None,
    )


def make_diagnosis(finding: Finding, device: str, *, bytes_per_step: float, steps_left: int | None) -> Diagnosis:
    """Return the public form of a finding, with the given rate and forecast."""
    line = finding.line
    return Diagnosis(
        cause=finding.cause,
        device=device,
        holder=finding.holder,
        location=line.location if line else None,
        bytes_per_step=bytes_per_step,
        steps_left=steps_left,
        advice=advice.describe(finding).advice,
        path=line.path if line else None,
    )


def finding_rows(finding: Finding, outlook: str | None = None) -> Rows:
    """Return the rows of a card that explain a finding."""
    words = advice.describe(finding)
    line = finding.line
    return [
        ("Cause", words.explanation),
        ("Held by", _holder_words(finding)),
        ("Through", kept.through(finding)),
        ("Where", hops.explain(finding)),
        ("Made at", line.with_text if line else None),
        ("Within", native_calls.within(finding)),
        ("Outlook", outlook),
        ("Fix", words.advice),
    ]


def _holder_words(finding: Finding) -> str | None:
    """Return the holder's path, over the user's own name for it and the library's object that has it."""
    known_as = finding.details.get("known_as")
    owner = None if finding.details.get("is_attached") else finding.details.get("library_owner")
    if owner and known_as:
        return f"{finding.holder}\ninside {owner}, reached through {known_as}"
    if owner:
        return f"{finding.holder}\ninside {owner}"
    where = "in an installed package" if kept.is_filled_by_installed_code(finding) else "in your code"
    return f"{finding.holder}\n{where}: {known_as}" if known_as else finding.holder
