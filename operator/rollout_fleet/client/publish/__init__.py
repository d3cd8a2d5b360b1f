"""Taking a version from the trainer to the fleet: copy, encode, store, post the sync, wait.

Start with `pipeline`, which makes those steps in that order.
"""
