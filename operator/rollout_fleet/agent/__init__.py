"""The agent: the sidecar that owns one engine, and is the only way to it.

The files here are a replica's life. Read them in this order:

- `state` is the state machine, `plan` derives the next action from it, and `status` derives what others see.
  All three are pure.
- `replica` holds the state and takes events, and `state_file` keeps what a restart needs.
- `supervisor` carries out the plan, with `swap`, `output_checks`, `running_requests` and `watchdog`.
- `app` puts the loops and the routes together.

`engine` is the seam to vLLM, `proxy` is the path of a request, `sources` and `staging` get weights into the
pod, and `multinode` gets them to a replica's other pods.
"""
