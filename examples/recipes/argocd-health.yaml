# Teaches Argo CD when Lorakeet's resources are healthy. Merge it into Argo's own ConfigMap, rather than apply it:
#   kubectl patch configmap argocd-cm -n argocd --patch-file examples/recipes/argocd-health.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.lorakeet.dev_InferenceDeployment: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to see this spec."}
    end
    local health = {status = "Progressing", message = ""}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Stalled" and condition.status == "True" then
        return {status = "Degraded", message = condition.message}
      elseif condition.type == "Reconciling" and condition.status == "True" then
        return {status = "Progressing", message = condition.message}
      elseif condition.type == "Ready" and condition.status == "True" then
        health = {status = "Healthy", message = condition.message}
      elseif condition.type == "Ready" and condition.reason == "ScaledToZero" then
        health = {status = "Suspended", message = condition.message}
      end
    end
    return health
  resource.customizations.health.lorakeet.dev_LoRAAdapter: *health
