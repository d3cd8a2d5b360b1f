"""The trajectory queue: rows that gain fields over time, and that each named task reads once.

A queue has two halves. The `index` is a SQLite database that knows which rows exist, where their values are,
and which task has had them. The `storage` holds the values, as chunks of bytes. Values never pass through the
index, so a transaction is short however large its rows are.

The modules here are the side that runs in the user's process, starting from `handle.TrajectoryQueue`. They
reach the index through a `backend`, which opens it in this process or calls a Ray actor that has it open.
"""
