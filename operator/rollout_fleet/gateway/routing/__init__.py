"""Which replica gets a request, and when.

The fleet's queue is here. An engine is given only what it can decode now and a short backlog, so that the
rest can still go to whichever replica has room first.
"""
