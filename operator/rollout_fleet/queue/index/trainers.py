"""Tells which task trains on the groups of a partition's streams.

A reader need not say that it trains, so the answer can change as tasks come and show what they do, and two
tasks can be equally likely. All such tasks count as the trainer, so that no group escapes the real one.

A trainer typically gives its version, reads the tokens, and writes no fields back. Failing those signs, it is
a task that had read by the time the run published a version, or one that is named in `free_after`.
"""

from rollout_fleet.queue.index.sqlite.database import QueueIndex

_GIVES_VERSION = "json_extract(last_ask, '$.version') NOTNULL"
_READS_TOKENS = "'token_ids' IN (SELECT value FROM json_each(fields))"
_HAS_FREE_AFTER = "json_array_length(free_after)"
_IS_CANDIDATE = f"iif({_HAS_FREE_AFTER}, name IN (SELECT value FROM json_each(free_after)), 1)"
_LIKELIHOOD = f"""CASE
    WHEN {_GIVES_VERSION} AND NOT writes THEN 4
    WHEN {_GIVES_VERSION} OR ({_READS_TOKENS} AND NOT writes) THEN 3
    WHEN (read_before_publish OR {_HAS_FREE_AFTER}) AND ({_READS_TOKENS} OR NOT writes) THEN 2
    WHEN {_HAS_FREE_AFTER} THEN 1
END"""


def find(index: QueueIndex, part: int) -> list[int]:
    """Returns the tasks that are likeliest to be the trainer, among those of `free_after` if that is set.

    The one that reads the most fields comes first, and sets the streams' pace.
    """
    candidates = index.execute(
        f"SELECT id, {_LIKELIHOOD} AS likelihood FROM tasks, queue "
        f"WHERE part = ? AND last_ask NOTNULL AND {_IS_CANDIDATE} AND likelihood "
        "ORDER BY likelihood DESC, json_array_length(fields) DESC, id",
        part,
    ).fetchall()
    highest = max((likelihood for _, likelihood in candidates), default=None)
    return [task for task, likelihood in candidates if likelihood == highest]
