"""`TrajectoryQueue`: a ledger says who has had which row, and a store holds the values."""
