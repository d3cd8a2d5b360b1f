# Health checks for Argo CD. Merge them into its ConfigMap:
#   kubectl -n argocd patch configmap argocd-cm --patch-file argocd-health.yaml
data:
  resource.customizations.health.rolloutfleet.dev_RolloutReplica: |
    local status = obj.status or {}
    local ready = nil
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Ready" then ready = condition end
    end
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator."}
    end
    -- Nodes may be on their way to a pod that cannot be scheduled.
    if ready.reason == "Starting" or ready.reason == "Unschedulable" then
      return {status = "Progressing", message = ready.message}
    end
    if ready.status ~= "True" and ready.reason ~= "ScaledToZero" then
      return {status = "Degraded", message = ready.message}
    end
    if status.updatedReplicas ~= status.replicas then
      return {status = "Progressing", message = "Replacing replicas."}
    end
    -- A trainer may pause its fleet at every step, so a pause does not change the health.
    return {status = "Healthy", message = ready.message}
  resource.customizations.health.rolloutfleet.dev_WeightSync: |
    local status = obj.status or {}
    local healths = {Complete = "Healthy", Superseded = "Healthy", Failed = "Degraded"}
    local message = "Waiting for the operator."
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Finished" then message = condition.message end
    end
    return {status = healths[status.phase or "Pending"] or "Progressing", message = message}
