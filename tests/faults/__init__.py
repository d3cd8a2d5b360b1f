"""The fault suite breaks a fleet at random while it trains and serves, and checks its promises.

A testbed offers the faults, `schedule` injects them, and `load` sends the requests. All note what they see in
one `history`, which the `checker` reads afterwards.
"""
