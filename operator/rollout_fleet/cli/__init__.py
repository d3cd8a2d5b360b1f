"""The `rollout-fleet` command, which is also the kubectl plugin.

`main` puts the program together. The commands are in `monitoring`, `control` and `weights`.
"""
