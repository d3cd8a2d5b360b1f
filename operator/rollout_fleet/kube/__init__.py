"""A small Kubernetes client for the operator and for trainers. Nothing else imports `kubernetes`."""
