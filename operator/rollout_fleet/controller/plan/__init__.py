"""The operator's decisions, as pure functions of what a reconcile has observed."""
