"""The queue's records in SQLite: which rows exist, where their values are, and which task has had them.

An operation is a function that takes the `QueueIndex` first, runs in one transaction, and never waits. Each
may be repeated, since Ray sends a call again if its actor restarts. An operation that may leave chunks unused
returns that garbage, for the caller to delete from the store.

`sqlite/schema.py` describes the tables. Three of their columns are also names throughout this package:

- `part` is the id of a partition.
- `seq` is a row's position in its partition. A row range is known by the seq of its first row.
- `lead` is the seq of a group's first row, by which the group is known.
"""
