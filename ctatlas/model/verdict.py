"""How far a result can be trusted, judged without any ground truth."""

from __future__ import annotations

from dataclasses import dataclass

GOOD, REVIEW, CUT, ABSENT = "good", "review", "cut", "absent"
#: From the least to the most in need of a look.
STATES = (GOOD, CUT, ABSENT, REVIEW)


@dataclass(frozen=True)
class Verdict:
    """On one structure or one bone fit."""

    #: One of `STATES`. "cut" means that the field of view ends inside it.
    state: str = GOOD
    #: Why it is not good, in words for the user.
    reason: str = ""

    @property
    def urgency(self) -> int:
        return STATES.index(self.state)
