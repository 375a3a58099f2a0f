"""`stale` on every family that a discovery mapped, and what that says of the whole cache."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from cachectl.discover import document
from cachectl.discover.doubts import is_newer
from cachectl.discover.matching import WHOLE
from cachectl.discover.result import Discovery, Mapped
from cachectl.keyspace.survey import Progress
from cachectl.servers.pasteable import Pasteable
from cachectl.servers.postgres import Connection, waiting_of_a_batch_s
from cachectl.servers.topology import Deployment
from cachectl.stale.inspection import (
    Access,
    Inspection,
    KnownKeys,
    Question,
    Staleness,
    run_together,
)
from cachectl.stale.judgement import Judgement
from cachectl.stale.query import QueryTruth
from cachectl.stale.rows import content_of
from cachectl.stale.runner import Runner, standby_notes
from cachectl.stale.stored import Stored


class _WaryTruth(QueryTruth):
    """A discovery saw only a few keys of the family. Another may be state, so it is not stale."""

    def __init__(self, db: Connection, family: Mapped, ignored: Collection[str], timeout_s: float):
        assert family.check
        super().__init__(db, family.template, family.check.query or "", ignored, timeout_s)
        self._family = family

    def judge(self, stored: Mapping[bytes, Stored]) -> dict[bytes, Judgement]:
        verdicts = super().judge(stored)
        for key, verdict in verdicts.items():
            if verdict.stale and (why := self._why_it_may_be_state(stored[key], verdict)):
                verdicts[key] = Judgement(unknown=why)
        return verdicts

    def _why_it_may_be_state(self, stored: Stored, verdict: Judgement) -> str | None:
        family = self._family
        if family.known_cache or stored.entry:
            return None
        if is_newer(verdict.differences):
            return "it is newer than its row, so it may be a write that is not saved yet"
        _, content = content_of(stored)
        is_record = isinstance(content, dict) and WHOLE not in family.fields
        if family.is_copy and is_record and self.comparer.other_fields(content):
            return "it has fields that the rest of its family lacks, so it may be state"
        return None


@dataclass(frozen=True)
class WholeCache:
    found: Discovery
    checks: Sequence[tuple[Mapped, Inspection]]

    @property
    def outcomes(self) -> list[Staleness]:
        return [check.outcome for _, check in self.checks]

    @property
    def evictable(self) -> list[Inspection]:
        return [check for family, check in self.checks if family.is_copy]

    @property
    def keys(self) -> int:
        return self.found.keys(*self.found.families, *self.found.unmapped)

    @property
    def state_keys(self) -> int:
        return self.found.keys(*(each for each in self.found.unmapped if each.is_state))

    def _scaled(self, count_of: Callable[[Staleness], int]) -> float:
        """Each family's sample stands for all its keys."""
        return sum(
            self.found.keys(family) * count_of(check.outcome) / check.outcome.sampled
            for family, check in self.checks
            if check.outcome.sampled
        )

    @property
    def checked_keys(self) -> float:
        return self._scaled(lambda outcome: outcome.judged)

    @property
    def checked_share(self) -> float | None:
        return self.checked_keys / self.keys if self.keys else None

    @property
    def stale_share(self) -> float | None:
        """Of the keys that could be checked."""
        stale_keys = self._scaled(lambda outcome: outcome.stale)
        return stale_keys / self.checked_keys if self.checked_keys else None

    @property
    def unchecked(self) -> list[tuple[str, str, int]]:
        """Each family's pattern, the reason, and its keys."""
        found = self.found
        rows = [(each.pattern, each.reason, found.keys(each)) for each in found.unmapped]
        rows += [
            (each.pattern, f"The values look like rows of {each.table}. {why}", found.keys(each))
            for each in found.families
            if (why := each.why_unchecked)
        ]
        return sorted(rows, key=lambda row: -row[2])

    @property
    def unchecked_keys(self) -> int:
        """Of those that may be cache."""
        return round(self.keys - self.state_keys - self.checked_keys)

    @property
    def unseen(self) -> str | None:
        """Why finding nothing stale would be no all-clear."""
        if self.unchecked_keys > self.checked_keys:
            return "most keys that may be cache could not be checked"
        return None


def check_all(
    runner: Runner,
    deployment: Deployment,
    db: Connection,
    found: Discovery,
    paste: Pasteable,
    ignored: Collection[str],
    progress: Progress,
) -> WholeCache:
    options, checks = runner.options, []
    access = Access(deployment, options.max_load, waiting_of_a_batch_s(db))
    are_all = found.weight == 1
    for family in found.families:
        if family.why_unchecked:
            continue
        # Only its own scan finds every key of a server that was sampled.
        known = KnownKeys(family.names, are_all) if are_all or options.sample else None
        check = Inspection(
            access, _WaryTruth(db, family, ignored, runner.timeout_s), options, known
        )
        outcome = check.outcome
        outcome.following, outcome.followed = (family.table, family.template), family.followed
        if (reasons := document.reasons_of(family)) and not family.followed:
            spared = [] if family.is_copy else ["So --evict leaves it alone."]
            outcome.question = Question(" ".join(reasons + spared), document.fix_for(family, paste))
        checks.append((family, check))
    notes = standby_notes(db)
    run_together([check for _, check in checks], progress)
    for _, check in checks:
        check.outcome.notes = [n for n in (*check.outcome.notes, *notes) if n not in found.notes]
    return WholeCache(found, checks)
