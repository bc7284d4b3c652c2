{{- /* Templates, since Helm never upgrades what stands in a chart's crds/ folder. */}}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
---
{{ include "lorakeet.crd" (list $ $path) }}
{{- end }}
