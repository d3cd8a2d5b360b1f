"""What a trainer finds in its environment when it runs in a replica's pod."""

NAME_VARIABLE = "ROLLOUT_FLEET_NAME"
URL_VARIABLE = "ROLLOUT_FLEET_URL"
POD_IP_VARIABLE = "ROLLOUT_FLEET_POD_IP"
UPLOADS_VARIABLE = "ROLLOUT_FLEET_UPLOADS"
"""A folder in shared memory, from which the agent of the same pod takes uploads."""
