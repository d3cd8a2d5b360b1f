"""These tests share one fleet of two replicas. Each sets up what it needs, so they run in any order."""
