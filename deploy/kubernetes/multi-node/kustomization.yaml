# An indexed Job with a pod for each node, and one coordinator that all ranks reach over TLS.
# First run: deploy/make-credentials.sh deploy/kubernetes/multi-node/credentials evictd
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/instance: multi-node-example  # becomes the `job` label in Prometheus
      app.kubernetes.io/part-of: evictd

images:
  - {name: evictd, newTag: 0.2.0}
  - {name: evictd-trainer, newTag: 0.2.0}

resources:
  - coordinator.yaml
  - trainers.yaml
  - network-policy.yaml

configMapGenerator:
  - name: evictd
    files: [evictd.toml]

secretGenerator:
  - name: evictd-client  # all that a trainer gets
    files: [credentials/ca.crt, credentials/token]
  - name: evictd-server
    files: [credentials/tls.crt, credentials/tls.key, credentials/operator-token]

generatorOptions:
  # Under a fixed name, a changed config or token reaches the running pods. A new name would need a new Job.
  disableNameSuffixHash: true
