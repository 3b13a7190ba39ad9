{{/* About the bytes of a size or a quantity, for comparing them. G counts as Gi, and "auto" or nothing as 0. */}}
{{- define "evictd.bytes" -}}
{{- $text := toString . | lower | replace "_" "" }}
{{- $units := dict "" 1 "k" 1024 "m" 1048576 "g" 1073741824 "t" 1099511627776 "p" 1125899906842624 }}
{{- regexFind "[0-9.]+(e[+0-9]+)?" $text | mulf (regexFind "[kmgtp]" $text | get $units) }}
{{- end }}
