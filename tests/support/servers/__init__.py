"""Real servers of other projects, which tests start on loopback."""
