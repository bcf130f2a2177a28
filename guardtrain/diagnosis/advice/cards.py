"""Putting a finding into a public `Diagnosis`, and into the rows of a card."""

import math

from guardtrain.common.cards import Rows
from guardtrain.diagnosis import advice as causes
from guardtrain.events import Diagnosis
from guardtrain.policy.findings import Finding
from guardtrain.policy.reports import Account
from guardtrain.sensing import resources


def diagnosis_of(account: Account) -> Diagnosis:
    finding, is_count = account.finding, resources.BY_NAME[account.resource].is_count
    return Diagnosis(
        cause=finding.cause,
        device=account.reading.device,
        holder=finding.holder,
        location=finding.line.location if finding.line else None,
        bytes_per_step=float(finding.bytes_per_step or (0.0 if is_count else finding.rate)),
        steps_left=int(account.steps_left) if math.isfinite(account.steps_left) else None,
        advice=causes.describe(finding).advice,
        path=finding.line.path if finding.line else None,
    )


def finding_rows(finding: Finding, outlook: str | None = None) -> Rows:
    words, line = causes.describe(finding), finding.line
    return [
        ("Cause", words.explanation),
        ("Held by", finding.holder),
        ("Made at", f"{line.title}\n{line.text}".strip() if line else None),
        ("Outlook", outlook),
        ("Fix", words.advice),
    ]
