"""Holds a history against the promises. It knows nothing of how the fleet works."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from rollout_fleet import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase
from tests.faults.history import Answered, Asked, Healed, Intrusion, Judged, Outage, Published, Serving

FALSE_LABEL = "false label"
STALE_CACHE = "stale cache"
FORBIDDEN_VERSION = "forbidden version"
FALSE_STATUS = "false status"
WENT_BACK = "went back"
LOST_REQUEST = "lost request"
STUCK = "stuck"
STOPPED_SERVING = "stopped serving"
LET_IN = "let in"


@dataclass(frozen=True)
class Violation:
    kind: str
    detail: str


def check(history, judge_tokens):
    """`judge_tokens(answer, versions)` knows the model. It yields what is wrong with an answer's tokens."""
    answers, agent_statuses = history.events(Answered), history.events(Serving)
    served = {version for answer in answers for version in answer.versions}
    served |= {
        each for each in (*(r.version for r in agent_statuses), *(a.oldest_version for a in answers)) if each
    }
    return [
        *(violation for answer in answers if answer.token_ids for violation in judge_tokens(answer, served)),
        *_check_forbidden(history.events(Published), served),
        *_check_statuses(history.events(Judged), history.events(Published), served),
        *_check_order(answers, agent_statuses),
        *_check_contexts(history.events(Asked), answers, agent_statuses, history.events(Healed)),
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
        *(Violation(LET_IN, str(each)) for each in history.events(Intrusion) if each.status != 401),
    ]


def recovery_seconds(history, healed):
    """Until every replica serves a version that was published after the last fault."""
    fresh = {each.number for each in history.events(Published) if each.at > healed.at}
    agent_statuses = [
        each for each in history.events(Serving) if each.version and each.version.version in fresh
    ]
    arrivals = (
        min((each.at for each in agent_statuses if each.replica == replica), default=float("inf"))
        for replica in healed.replicas
    )
    return max(arrivals) - healed.at


def was_served_since(history, since, until=float("inf")):
    asked = {each.request for each in history.events(Asked) if each.at > since}
    return any(
        each.request in asked and each.token_ids and each.at < until for each in history.events(Answered)
    )


def _check_forbidden(published, served):
    flaws = {0: None} | {each.number: each.flaw for each in published}
    for version in served:
        if flaw := flaws.get(version.version, "nobody published it"):
            yield Violation(FORBIDDEN_VERSION, f"Version {version} was served, but {flaw}.")


def _check_statuses(judgements, published, served):
    """An ending never changes, a failed version is never served, and a flawed one is never complete."""
    flaws, last = {each.number: each.flaw for each in published}, {}
    for judged in judgements:
        if (before := last.get(judged.sync)) and before.phase.is_final:
            yield Violation(FALSE_STATUS, f"{judged.sync} went from {before.phase} to {judged.phase}.")
        if judged.phase is SyncPhase.COMPLETE and (flaw := flaws.get(judged.version.version)):
            yield Violation(FALSE_STATUS, f"{judged.sync} is complete, but {flaw}.")
        last[judged.sync] = judged
    failed = {each.version for each in last.values() if each.phase is SyncPhase.FAILED}
    tried_again = {each.version for each in last.values() if each.phase is not SyncPhase.FAILED}
    for version in (failed - tried_again) & served:
        yield Violation(FALSE_STATUS, f"Version {version} was served, but its sync failed.")


def _check_order(answers, agent_statuses):
    runs = defaultdict(list, {f"request {answer.request}": answer.versions for answer in answers})
    for agent_status in agent_statuses:
        if agent_status.version:
            runs[agent_status.replica].append(agent_status.version)
    for name, versions in runs.items():
        for earlier, later in itertools.pairwise(versions):
            if later < earlier:
                yield Violation(WENT_BACK, f"{name} went from {earlier} to {later}.")


def _check_contexts(requests, answers, agent_statuses, rounds):
    """An answer says what it ran under. That is never older than what every replica had when it was asked."""
    oldest = {answer.request: answer.oldest_version for answer in answers if answer.oldest_version}
    reached = dict.fromkeys(rounds[0].replicas if rounds else (), WeightVersion(0, 0))
    for event in sorted((*requests, *agent_statuses), key=lambda each: each.at):
        if isinstance(event, Serving):
            reached[event.replica] = event.version or reached[event.replica]
        elif event.request in oldest and oldest[event.request] < min(reached.values()):
            yield Violation(STALE_CACHE, f"{event} ran under {oldest[event.request]}.")


def _check_requests(requests, answers):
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
