"""All that ties the operator to Kubernetes: the backend, the watches, the Lease and the liveness probe."""
