# A relay beside a site's jobs, with no server of its own. docs/kubernetes.md explains it.
#
#   kubectl create secret generic site-token --from-file=token=site.token

links:
  far:
    address: gateway.example.org:8001
    secret: site-token
    bandwidth: 400Mbit/s
