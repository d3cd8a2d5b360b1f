"""Turns other trainers' calls, as the gateways pass them on, into the resources that the SDK would write."""
