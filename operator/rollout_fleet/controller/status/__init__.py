"""What the operator tells its users: the status of both resources, Events and metrics."""
