# Written from the Helm chart by `make manifests`. Edit your own copy freely.
# The coordinator hears from its trainers and from Prometheus, and calls no one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "evictd"
  labels:
    app.kubernetes.io/name: evictd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: evictd
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: trainers
      ports:
        - port: 7451
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports:
        - port: 9451  # not by name: network plugins need not look for names in init containers
---
# Trainers hear only from each other, on any port: gloo and NCCL choose theirs at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "trainers"
  labels:
    app.kubernetes.io/name: trainers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: trainers
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: trainers
