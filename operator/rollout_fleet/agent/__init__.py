"""The agent: the sidecar that owns one engine, and is the only way to it. Read it in this order:

- `state` is the replica's state machine, with all that is derived from it.
- `replica` holds the state and takes events. `state_file` keeps what a restart needs.
- `supervisor` carries out the plan. `swap` is its main action, and draws on `output_checks`,
  `running_requests` and `weight_transfer`. `watchdog` finds an engine that has stalled.
- `app` puts the loops and the routes together.

`engine` is the seam to vLLM. `proxy` and `admission` are the path of a request. `sources` and `staging` get
weights into the pod, and `multinode` gets them to a replica's other pods.
"""
