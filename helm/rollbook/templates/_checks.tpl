{{/* What an upgrade must not change. The StatefulSet carries it, as written: Kubernetes would respell a size. */}}
{{- define "rollbook.fixed" -}}
{{- $volume := .Values.persistence -}}
{{ dict "the store" (include "rollbook.store" .) "persistence.size" $volume.size "persistence.storageClass" $volume.storageClass | toJson }}
{{- end }}

{{/* Refuses, with the reason, what values.schema.json could only call invalid. */}}
{{- define "rollbook.check" -}}
{{- $name := include "rollbook.name" . -}}
{{- $v := .Values -}}

{{- if not $v.s3.bucket -}}
  {{- if gt (int $v.replicas) 1 -}}
    {{- fail "more than one replica needs S3: each would keep a store on its own volume, and show only some of the runs. Set s3.bucket, or replicas=1" -}}
  {{- end -}}
  {{- range $key, $value := $v.s3 -}}
    {{- if $value }}{{ fail (printf "s3.%s is set and s3.bucket is not, so runs would go to the volume. Set both, or neither" $key) }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- range $path, $auth := dict "auth" $v.auth "auth.admin" $v.auth.admin "auth.metrics" ($v.auth.metrics | default dict) -}}
  {{- if and $auth.token $auth.existingSecret -}}
    {{- fail (printf "%s.token and %s.existingSecret are both set. Keep one" $path $path) -}}
  {{- end -}}
  {{- with $auth.existingSecret -}}
    {{- $notes := lookup "v1" "Secret" $.Release.Namespace . | dig "metadata" "annotations" dict -}}
    {{- $isKept := eq (get $notes "helm.sh/resource-policy") "keep" -}}
    {{- if and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (has . (list $name (print $name "-admin") (print $name "-metrics"))) (not $isKept) -}}
      {{- fail (printf "%s.existingSecret names a Secret that the chart made, which Helm would now delete. To keep it, first run: kubectl annotate secret %s --namespace %s helm.sh/resource-policy=keep" $path . $.Release.Namespace) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $tokens := include "rollbook.tokens" . | fromYaml -}}
{{- $clashes := list
  (list "ROLLBOOK_TOKEN" "ROLLBOOK_ADMIN_TOKEN" "auth and auth.admin name the same token, so every trainer could delete runs. Give auth.admin another")
  (list "ROLLBOOK_TOKEN" "ROLLBOOK_METRICS_TOKEN" "auth and auth.metrics name the same token, so Prometheus could read runs. Give auth.metrics another")
  (list "ROLLBOOK_ADMIN_TOKEN" "ROLLBOOK_METRICS_TOKEN" "auth.admin and auth.metrics name the same token, so Prometheus could delete runs. Give auth.metrics another")
-}}
{{- range $clashes -}}
  {{- $one := get $tokens (index . 0) -}}
  {{- $other := get $tokens (index . 1) -}}
  {{- if and $one $other (or (and $one.given (eq $one.given $other.given)) (and (eq $one.secret $other.secret) (eq $one.key $other.key))) -}}
    {{- fail (last .) -}}
  {{- end -}}
{{- end -}}

{{- if and (or $v.tls.caKey $v.tls.serverName) (not $v.tls.existingSecret) -}}
  {{- fail "tls has settings but no certificate, so the service would speak plain text. Set tls.existingSecret" -}}
{{- end -}}
{{- if and $v.serviceAccount.existingName $v.serviceAccount.annotations -}}
  {{- fail "serviceAccount.annotations cannot go on serviceAccount.existingName. Annotate that account yourself" -}}
{{- end -}}
{{- if and $v.ingress.grpc.host (eq $v.ingress.grpc.host $v.ingress.http.host) -}}
  {{- fail "ingress.grpc.host and ingress.http.host are the same, and one host leads to one port. Give each its own" -}}
{{- end -}}

{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace $name -}}
{{- $wanted := include "rollbook.fixed" . | fromJson -}}
{{- range $what, $was := dig "metadata" "annotations" "rollbook/fixed" "{}" $installed | fromJson -}}
  {{- if ne $was (get $wanted $what) -}}
    {{- $why := ternary "the runs so far would not be in it" "Kubernetes cannot change a StatefulSet's volume claims" (eq $what "the store") -}}
    {{- $how := printf "kubectl delete statefulset %s --namespace %s --cascade=orphan" $name $.Release.Namespace -}}
    {{- fail (printf "%s would change from %q to %q, and %s. Pass the values of the install; or, if you mean it, see docs/operating.md and first run: %s" $what $was (get $wanted $what) $why $how) -}}
  {{- end -}}
{{- end -}}
{{- end }}
