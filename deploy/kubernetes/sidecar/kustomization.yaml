# One pod: the trainers, and evictd as a native sidecar that they reach over loopback.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/instance: sidecar-example  # becomes the `job` label in Prometheus
      app.kubernetes.io/part-of: evictd

images:
  - {name: evictd, newTag: 0.2.0}
  - {name: evictd-trainer, newTag: 0.2.0}

resources:
  - job.yaml
  - network-policy.yaml

configMapGenerator:
  - name: train-evictd
    files: [evictd.toml]

generatorOptions:
  # Under a fixed name, a changed file reaches the running daemon. A new name would need a new Job.
  disableNameSuffixHash: true
