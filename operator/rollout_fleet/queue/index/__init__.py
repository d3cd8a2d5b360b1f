"""The queue's records in SQLite. Each operation is a function that runs in one transaction and never waits.

All of them may be repeated, since a call to a Ray actor that restarts is sent again.
"""
