{{/* What the release's objects are named after. With a suffix it is still a valid name for a Service. */}}
{{- define "lorakeet.name" -}}
{{- hasPrefix "lorakeet" .Release.Name | ternary .Release.Name (print "lorakeet-" .Release.Name) | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "lorakeet.operator" -}}
{{ include "lorakeet.name" . }}-operator
{{- end }}

{{- define "lorakeet.ownLabels" -}}
app.kubernetes.io/name: lorakeet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root and one object's labels. The chart's own win over those, and those over `commonLabels`. */}}
{{- define "lorakeet.labelsWith" -}}
{{- $root := first . -}}
{{- merge (include "lorakeet.ownLabels" $root | fromYaml) (last . | default dict) ($root.Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{- define "lorakeet.labels" -}}
{{- include "lorakeet.labelsWith" (list . dict) -}}
{{- end }}

{{- define "lorakeet.operatorSelector" -}}
app.kubernetes.io/name: lorakeet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{/* Takes the root and a key of `image`, and gives that image's reference. */}}
{{- define "lorakeet.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $path := list ($image.registry | default "" | trimSuffix "/") (print "lorakeet-" (kebabcase (last .))) | compact | join "/" -}}
{{- get $image (last .) | default (print $path ":" ($image.tag | default $root.Chart.AppVersion)) -}}
{{- end }}
