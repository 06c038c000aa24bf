# Follows Envoy's FAQ on benchmarking. Other buffer limits and HTTP/2 codecs measured no better.

# Statistics cost CPU on every request, and nothing here reads them.
stats_config:
  stats_matcher: {reject_all: true}

static_resources:
  listeners:
    - address: $grpc
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: grpc
                codec_type: HTTP2
                stream_idle_timeout: 0s
                generate_request_id: false
                http2_protocol_options: &http2
                  max_concurrent_streams: 2048
                  initial_stream_window_size: 16777216
                  initial_connection_window_size: 268435456
                route_config:
                  virtual_hosts:
                    - name: triton
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: triton_grpc, timeout: 0s}}]
                http_filters: &router
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      dynamic_stats: false
                      suppress_envoy_headers: true
          ${tls}transport_socket: &tls
          ${tls}  name: envoy.transport_sockets.tls
          ${tls}  typed_config:
          ${tls}    "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          ${tls}    common_tls_context:
          ${tls}      alpn_protocols: [h2, http/1.1]
          ${tls}      tls_certificates: [{certificate_chain: &pem {filename: host.pem}, private_key: *pem}]
    - address: $http
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: http
                codec_type: HTTP1
                stream_idle_timeout: 0s
                generate_request_id: false
                route_config:
                  virtual_hosts:
                    - name: triton
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: triton_http, timeout: 0s}}]
                http_filters: *router
          ${tls}transport_socket: *tls

  clusters:
    - name: triton_grpc
      load_assignment: {cluster_name: triton_grpc, endpoints: [{lb_endpoints: $grpc_servers}]}
      per_connection_buffer_limit_bytes: 33554432
      load_balancing_policy: &least_request
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.least_request
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
                selection_method: $selection
      # The default of 1,024 would refuse part of a burst.
      circuit_breakers: &no_limits
        thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: *http2}
    - name: triton_http
      load_assignment: {cluster_name: triton_http, endpoints: [{lb_endpoints: $http_servers}]}
      per_connection_buffer_limit_bytes: 33554432
      load_balancing_policy: *least_request
      circuit_breakers: *no_limits
