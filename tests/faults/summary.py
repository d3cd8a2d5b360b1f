"""A run under faults, as a benchmark's result."""

from collections import Counter

from tests.faults.checker import recovery_seconds
from tests.faults.history import Answered, Fault, Healed


def summarize(history, violations):
    answers = history.events(Answered)
    return {
        "figures": {
            "faults_injected": len(history.events(Fault)),
            "violations": len(violations),
            "requests": len(answers),
            "tokens_checked": sum(len(answer.token_ids) for answer in answers),
            "versions_served": len({version for answer in answers for version in answer.versions}),
            "longest_recovery_seconds": max(
                recovery_seconds(history, each) for each in history.events(Healed)
            ),
        },
        "faults": Counter(fault.name for fault in history.events(Fault)),
        "violations": [f"{violation.kind}: {violation.detail}" for violation in violations[:100]],
    }
