{{/* The groups of alerts.yaml, with `monitoring.alerts.ruleLabels` and `overrides` applied. */}}
{{- define "lorakeet.alerts" -}}
{{- $settings := .Values.monitoring.alerts -}}
{{- $overrides := $settings.overrides | default dict -}}
{{- $group := first (.Files.Get "alerts.yaml" | fromYaml).groups -}}
{{- $names := list -}}
{{- $rules := list -}}
{{- range $rule := $group.rules -}}
  {{- $names = append $names $rule.alert -}}
  {{- $override := get $overrides $rule.alert | default dict -}}
  {{- $_ := mergeOverwrite $rule (dict "labels" ($settings.ruleLabels | default dict)) (pick $override "expr" "for" "labels" "annotations") -}}
  {{- if hasKey $override "threshold" -}}
    {{- $last := `> [0-9.]+\s*$` -}}
    {{- if not (regexMatch $last $rule.expr) -}}
      {{- fail (printf "monitoring.alerts.overrides.%s has no threshold to set. Override its expr" $rule.alert) -}}
    {{- end -}}
    {{- $_ := set $rule "expr" (regexReplaceAllLiteral $last $rule.expr (print "> " $override.threshold)) -}}
  {{- end -}}
  {{- if dig "enabled" true $override }}{{ $rules = append $rules $rule }}{{ end -}}
{{- end -}}
{{- range $name, $_ := $overrides -}}
  {{- if not (has $name $names) -}}
    {{- fail (printf "monitoring.alerts.overrides names %s, which is no alert. There are: %s" $name (join ", " $names)) -}}
  {{- end -}}
{{- end -}}
{{- dict "groups" (list (set $group "rules" $rules)) | toYaml -}}
{{- end }}
