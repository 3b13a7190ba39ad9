# Written from the Helm chart by `make manifests`. Edit your own copy freely.
# Nothing comes into the pod but scrapes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "train"
  labels:
    app.kubernetes.io/name: train
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: train
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports:
        - port: 9451  # not by name: network plugins need not look for names in init containers
