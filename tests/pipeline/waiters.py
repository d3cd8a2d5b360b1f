"""Lets a test know that calls are waiting before it acts."""

import threading


def watch_waiters(queue, monkeypatch):
    """Returns a set that gains each thread that waits on the queue's ledger."""
    desk, threads = queue._connection.desk, set()
    wait = desk.wait

    def noting(*arguments):
        threads.add(threading.get_ident())
        wait(*arguments)

    monkeypatch.setattr(desk, "wait", noting)
    return threads
