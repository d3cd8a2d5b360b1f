"""Tells which task trains on the groups of a partition's streams.

A reader need not say that it trains, so the answer can change as tasks come and show what they do, and two
tasks can be equally likely. All such tasks count as the trainer, so that no group escapes the real one.
"""

from rollout_fleet.queue.index.sqlite.database import QueueIndex

_HAS_VERSION = "json_extract(last_ask, '$.version') NOTNULL"
_READS_TOKENS = "'token_ids' IN (SELECT value FROM json_each(fields))"
_LIKELIHOOD = f"""CASE
    WHEN {_HAS_VERSION} AND NOT writes THEN 4
    WHEN {_HAS_VERSION} OR ({_READS_TOKENS} AND NOT writes) THEN 3
    WHEN (read_before_publish OR json_array_length(free_after)) AND ({_READS_TOKENS} OR NOT writes) THEN 2
    WHEN json_array_length(free_after) THEN 1
END"""


def find(ledger: QueueIndex, part: int) -> list[int]:
    """Returns the likeliest tasks, of `free_after` if that is set. The first reads the most fields.

    That first one sets the streams' pace.
    """
    tasks = ledger.run(
        f"SELECT id, {_LIKELIHOOD} AS likelihood FROM tasks, queue WHERE part = ? AND last_ask NOTNULL "
        "AND iif(json_array_length(free_after), name IN (SELECT value FROM json_each(free_after)), 1) "
        "AND likelihood ORDER BY likelihood DESC, json_array_length(fields) DESC, id",
        part,
    ).fetchall()
    return [task for task, likelihood in tasks if likelihood == tasks[0][1]]
