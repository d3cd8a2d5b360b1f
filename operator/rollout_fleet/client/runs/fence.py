from rollout_fleet.client.connection.fencing import watch_until_fenced

await_fence = watch_until_fenced
