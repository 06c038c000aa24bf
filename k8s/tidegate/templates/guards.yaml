{{/* Mistakes that the schema cannot see. This file renders nothing. */}}

{{- $valkey := .Values.valkey -}}
{{- if and $valkey.enabled $valkey.address -}}
{{- fail "set valkey.enabled or valkey.address, not both" -}}
{{- end -}}
{{- if and (gt (int .Values.gateway.replicas) 1) (not (include "tidegate.valkeyAddress" .)) -}}
{{- fail "several gateway replicas need Valkey: set valkey.enabled or valkey.address" -}}
{{- end -}}
{{- if and $valkey.enabled (or (hasKey $valkey.config "tls") (hasKey $valkey.config "username")) -}}
{{- fail "the chart's own Valkey has neither TLS nor users: name one of yours in valkey.address" -}}
{{- end -}}

{{- $tenants := .Values.config.tenants | default dict -}}
{{- $everyAddress := "/0+( |$)" -}}
{{- $strangersHaveTenant := not $tenants -}}
{{- range $name, $tenant := $tenants -}}
{{- if regexMatch $everyAddress (join " " $tenant.networks) }}{{ $strangersHaveTenant = true }}{{ end -}}
{{- if and $tenant.group (not (hasKey ($.Values.config.groups | default dict) $tenant.group)) -}}
{{- fail (printf "config.tenants.%s.group names %s, which is not in config.groups" $name $tenant.group) -}}
{{- end -}}
{{- range $tenant.tokens -}}
{{- if not (hasPrefix "sha256:" .) -}}
{{- fail (printf "config.tenants.%s.tokens would put a plain token in a ConfigMap: give its sha256: form, or use token_files and a Secret in gateway.mounts" $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $endpoints := include "tidegate.endpoints" . | fromYaml -}}
{{- $ports := dict -}}
{{- range $name, $endpoint := $endpoints -}}
{{- $hasRanges := and $endpoint.sourceRanges (not (regexMatch $everyAddress (join " " $endpoint.sourceRanges))) -}}
{{- $needsCertificate := dig "tls" "require_client_certificate" false $endpoint.config -}}
{{- $needsIdentity := not (or $strangersHaveTenant $endpoint.config.tenant) -}}
{{- if and (eq $endpoint.type "LoadBalancer") (not (or $hasRanges $needsCertificate $needsIdentity $endpoint.allowAnyone)) -}}
{{- fail (printf "endpoints.%s would serve anyone who can reach it: give it sourceRanges, require credentials (config.tenants, and no tenant for strangers), or set its allowAnyone" $name) -}}
{{- end -}}
{{- with get $ports (toString $endpoint.port) -}}
{{- fail (printf "the names of the endpoints %s and %s map to the same ports in the pod: rename one" . $name) -}}
{{- end -}}
{{- $_ := set $ports (toString $endpoint.port) $name -}}
{{- end -}}

{{- range $name, $link := .Values.links -}}
{{- if hasKey ($.Values.pools | default dict) $name -}}
{{- fail (printf "links.%s has the name of a pool: rename one" $name) -}}
{{- end -}}
{{- $config := $link.config | default dict -}}
{{- if and $link.secret (not (or (dig "tls" true $link) (hasKey $config "tls") $config.token_without_tls)) -}}
{{- fail (printf "links.%s would send its token in the clear: leave tls on, or set its config.token_without_tls" $name) -}}
{{- end -}}
{{- end -}}

{{- if not (or .Values.pools .Values.links) -}}
{{- fail "pools is empty: start from k8s/values-laptop.yaml, k8s/values-gke.yaml or k8s/values-relay.yaml" -}}
{{- end -}}
{{- range $name, $pool := include "tidegate.pools" . | fromYaml -}}
{{- if not (or $pool.emulate (and $pool.image $pool.repositories)) -}}
{{- fail (printf "pools.%s needs Triton's image and its repositories, or emulate" $name) -}}
{{- end -}}
{{- if and $pool.maxReplicas (lt (int $pool.maxReplicas) (int $pool.minReplicas)) -}}
{{- fail (printf "pools.%s.maxReplicas is below its minReplicas" $name) -}}
{{- end -}}
{{- if and $pool.scales (not (and $.Values.autoscaling.prometheus $.Values.monitoring.scrape)) -}}
{{- fail (printf "pools.%s scales on demand, which needs autoscaling.prometheus and monitoring.scrape" $name) -}}
{{- end -}}
{{- end -}}

{{- with .Values.loadgen -}}
{{- if and .enabled .endpoint (not (hasKey $endpoints .endpoint)) -}}
{{- fail (printf "loadgen.endpoint names %s, which is no endpoint" .endpoint) -}}
{{- end -}}
{{- if and .enabled (not .args) -}}
{{- fail "loadgen.args must name a model, a preset or a scenario" -}}
{{- end -}}
{{- end -}}
