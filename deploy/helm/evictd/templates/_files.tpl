{{/* Takes the context, and the name of a link in files/. A checkout without links leaves the target's path there. */}}
{{- define "evictd.file" -}}
{{- $text := (first .).Files.Get (printf "files/%s" (last .)) }}
{{- if or (not $text) (hasPrefix "../" $text) }}
{{- fail (printf "files/%s must be a symbolic link into deploy/; clone with core.symlinks=true, and copy the chart with `helm package`" (last .)) }}
{{- end }}
{{- $text }}
{{- end }}
