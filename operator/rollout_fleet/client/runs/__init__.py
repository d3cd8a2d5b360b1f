"""The life of a run, which is one trainer's hold on one epoch of a fleet.

A run begins by claiming an epoch. It is fenced once another run or a rollback has claimed a later one.
"""
