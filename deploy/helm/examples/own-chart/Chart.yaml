# A chart of your own that puts the sidecar in its pod. Run `helm dependency update` here, then install it.
apiVersion: v2
name: own-chart
version: 0.2.0
dependencies:
  - {name: evictd, version: 0.2.0, repository: "file://../../evictd"}
