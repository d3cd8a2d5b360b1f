"""Lets a test know that calls are waiting before it acts."""

import threading


def watch_waiters(queue, monkeypatch):
    """Returns a set that gains each thread that waits on the queue's ledger."""
    backend, threads = queue._connection.backend, set()
    wait = backend.wait

    def noting(*arguments):
        threads.add(threading.get_ident())
        wait(*arguments)

    monkeypatch.setattr(backend, "wait", noting)
    return threads
