"""Reaching a fleet: its desired state through a `FleetApi`, and its replicas through the gateway."""
