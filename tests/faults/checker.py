"""Checks a history against the fleet's promises. It knows nothing of how the fleet works."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from rollout_fleet import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase
from tests.faults.history import (
    Answered,
    Asked,
    Healed,
    Outage,
    Published,
    Serving,
    SyncChanged,
    UnauthorizedCall,
)

FALSE_LABEL = "false label"
STALE_CACHE = "stale cache"
FORBIDDEN_VERSION = "forbidden version"
FALSE_STATUS = "false status"
WENT_BACK = "went back"
LOST_REQUEST = "lost request"
STUCK = "stuck"
STOPPED_SERVING = "stopped serving"
LET_IN = "let in without the token"


@dataclass(frozen=True)
class Violation:
    kind: str
    detail: str


def check(history, check_tokens):
    """Returns every violation in the history.

    `check_tokens(answer, served_versions)` knows the model, and yields what is wrong with an answer's tokens.
    """
    answers, statuses = history.events(Answered), history.events(Serving)
    served = {version for answer in answers for version in answer.versions}
    served |= {answer.oldest_version for answer in answers if answer.oldest_version}
    served |= {status.version for status in statuses if status.version}
    return [
        *(violation for answer in answers if answer.token_ids for violation in check_tokens(answer, served)),
        *_check_forbidden(history.events(Published), served),
        *_check_statuses(history.events(SyncChanged), history.events(Published), served),
        *_check_order(answers, statuses),
        *_check_contexts(history.events(Asked), answers, statuses, history.events(Healed)),
        *_check_requests(history.events(Asked), answers),
        *(
            Violation(STUCK, f"No recovery within {healed.seconds} s of {healed.at:.1f}.")
            for healed in history.events(Healed)
            if recovery_seconds(history, healed) > healed.seconds
        ),
        *(
            Violation(STOPPED_SERVING, f"No request was answered in {outage}.")
            for outage in history.events(Outage)
            if not was_served_since(history, outage.since, outage.at)
        ),
        *(Violation(LET_IN, str(each)) for each in history.events(UnauthorizedCall) if each.status != 401),
    ]


def recovery_seconds(history, healed):
    """Returns how long it took until every replica served a version published after the last fault."""
    fresh = {each.number for each in history.events(Published) if each.at > healed.at}
    statuses = [each for each in history.events(Serving) if each.version and each.version.version in fresh]
    arrivals = (
        min((each.at for each in statuses if each.replica == replica), default=float("inf"))
        for replica in healed.replicas
    )
    return max(arrivals) - healed.at


def was_served_since(history, since, until=float("inf")):
    """Returns whether any request was both sent and answered between these times."""
    asked = {each.request for each in history.events(Asked) if each.at > since}
    return any(
        each.request in asked and each.token_ids and each.at < until for each in history.events(Answered)
    )


def _check_forbidden(published, served):
    """Only the base model and versions that were published without a flaw are served."""
    flaws = {0: None} | {each.number: each.flaw for each in published}
    for version in served:
        if flaw := flaws.get(version.version, "nobody published it"):
            yield Violation(FORBIDDEN_VERSION, f"Version {version} was served, but {flaw}.")


def _check_statuses(sync_changes, published, served):
    """A final phase never changes, a failed version is never served, and a flawed one is never complete."""
    flaws, last = {each.number: each.flaw for each in published}, {}
    for change in sync_changes:
        if (before := last.get(change.sync)) and before.phase.is_final:
            yield Violation(FALSE_STATUS, f"{change.sync} went from {before.phase} to {change.phase}.")
        if change.phase is SyncPhase.COMPLETE and (flaw := flaws.get(change.version.version)):
            yield Violation(FALSE_STATUS, f"{change.sync} is complete, but {flaw}.")
        last[change.sync] = change
    failed = {each.version for each in last.values() if each.phase is SyncPhase.FAILED}
    tried_again = {each.version for each in last.values() if each.phase is not SyncPhase.FAILED}
    for version in (failed - tried_again) & served:
        yield Violation(FALSE_STATUS, f"Version {version} was served, but its sync failed.")


def _check_order(answers, statuses):
    """Neither an answer nor a replica ever goes back to an older version."""
    sequences = defaultdict(list, {f"request {answer.request}": answer.versions for answer in answers})
    for status in statuses:
        if status.version:
            sequences[status.replica].append(status.version)
    for name, versions in sequences.items():
        for earlier, later in itertools.pairwise(versions):
            if later < earlier:
                yield Violation(WENT_BACK, f"{name} went from {earlier} to {later}.")


def _check_contexts(requests, answers, statuses, rounds):
    """No answer reads a cache that is older than what every replica served when the request was sent."""
    oldest = {answer.request: answer.oldest_version for answer in answers if answer.oldest_version}
    reached = dict.fromkeys(rounds[0].replicas if rounds else (), WeightVersion(0, 0))
    for event in sorted((*requests, *statuses), key=lambda each: each.at):
        if isinstance(event, Serving):
            reached[event.replica] = event.version or reached[event.replica]
        elif event.request in oldest and oldest[event.request] < min(reached.values()):
            yield Violation(STALE_CACHE, f"{event} ran under {oldest[event.request]}.")


def _check_requests(requests, answers):
    """Each request gets exactly one answer, of its full length and by its deadline."""
    results = defaultdict(list)
    for answer in answers:
        results[answer.request].append(answer)
    for asked in requests:
        endings = [
            each.error or (each.finish_reason, len(each.token_ids), each.at <= asked.at + asked.seconds)
            for each in results[asked.request]
        ]
        if endings != [("length", asked.tokens, True)]:
            yield Violation(LOST_REQUEST, f"{asked} ended as {endings}.")
