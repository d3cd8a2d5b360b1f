"""A replica that spans several pods: the followers' agent, and the leader's loop that gives them weights."""
