#!/bin/bash
# Writes the manifests of the kustomize examples from the chart, into deploy/kubernetes or the given folder.
set -euo pipefail

here=$(dirname "$0")
folder=${1:-$here/../kubernetes}

write() {
    local example=$1 file=$2 template=$3 manifests
    shift 3
    # kustomization.yaml adds the labels that name the job, so they are left out.
    manifests=$(
        "${HELM:-helm}" template "$@" "$here/evictd" --values "$here/examples/$example.yaml" \
            --set credentials.create=false --show-only "templates/$template" |
            sed -E '1d; /^# Source:/d; /app.kubernetes.io\/(instance|part-of):/d'
    )
    mkdir -p "$folder/$example"
    printf '%s\n' "# Written from the Helm chart by \`make manifests\`. Edit your own copy freely." "$manifests" |
        cat -s >"$folder/$example/$file"
}

write sidecar job.yaml trainers.yaml train
write sidecar network-policy.yaml network-policy.yaml train
for file in coordinator.yaml trainers.yaml network-policy.yaml; do
    write multi-node "$file" "$file" trainers --set fullnameOverride=evictd
done
