{{/*
Takes the root and a file's path, and gives that CRD if it is this release's to manage. One that
was put there by other means is left alone: Helm would refuse the whole release over it.
*/}}
{{- define "lorakeet.crd" -}}
{{- $root := first . -}}
{{- $crd := $root.Files.Get (last .) | fromYaml -}}
{{- if $root.Values.crds.install -}}
{{- $present := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name -}}
{{- $marks := dig "metadata" "annotations" dict $present -}}
{{- $owner := print (get $marks "meta.helm.sh/release-namespace") "/" (get $marks "meta.helm.sh/release-name") -}}
{{- if or (not $present) (eq $owner (print $root.Release.Namespace "/" $root.Release.Name)) -}}
{{- with $root.Values.commonLabels }}{{ $_ := merge $crd.metadata (dict "labels" (deepCopy .)) }}{{ end -}}
{{- merge $crd (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | toYaml -}}
{{- end -}}
{{- end -}}
{{- end }}
