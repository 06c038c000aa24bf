# Two gateways whose only servers are nodes that join from batch jobs. docs/kubernetes.md explains it.
#
#   kubectl create secret tls join-tls --cert=gateway.pem --key=gateway.key
#   kubectl create secret generic node-token --from-file=token=nodes.token

gateway:
  replicas: 2

valkey:
  enabled: true

join:
  tlsSecret: join-tls
  # Where the batch jobs dial from.
  sourceRanges: [192.0.2.0/24]
  annotations:
    external-dns.alpha.kubernetes.io/hostname: join-{replica}.example.org
  pools:
    batch:
      secret: node-token
      config: { scale_from_zero: true }
