#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#
# Runs the daemon on the job's first node, and torchrun on every node. The arguments are torchrun's:
#   EVICTD_MEMORY_TARGET=4MiB sbatch deploy/slurm/train.sbatch --nproc-per-node=2 deploy/trainer/train.py
# Submit it from a folder that all nodes share. The daemon reads its settings from the EVICTD_ variables.
# To spill, set EVICTD_DISK_TARGET, and give the trainer a folder on each node's own disk: train.py --spill=/tmp
set -euo pipefail

# sbatch runs a copy of this script, which cannot find the files beside the original.
deploy=${DEPLOY_DIR:-$SLURM_SUBMIT_DIR/deploy}
folder=$SLURM_SUBMIT_DIR/evictd-$SLURM_JOB_ID
head=$SLURMD_NODENAME
target=$SLURM_SUBMIT_DIR/evictd-targets/$SLURM_JOB_ID.json

stop_daemon() {
    for pid in $(jobs -p); do
        kill "$pid" 2>/dev/null || true
    done
    wait
    rm -rf "$folder/credentials" "$target"
}
trap stop_daemon EXIT

rm -rf "$folder/credentials" # a requeued job has the same ID, and may have another first node
"$deploy/make-credentials.sh" "$folder/credentials" "$head"
export EVICTD_JOB=slurm-$SLURM_JOB_ID
export EVICTD_TLS_CA=$folder/credentials/ca.crt
export EVICTD_TOKEN_FILE=$folder/credentials/token
# A trainer that gets no allowance fails with the cause. Thousands of ranks take a while to let in.
export EVICTD_REQUIRED=${EVICTD_REQUIRED:-1}
export EVICTD_START_TIMEOUT=${EVICTD_START_TIMEOUT:-120}

# Asks the kernel, since another job's daemon would count a connection as a refused worker.
ports_are_taken() {
    local listening
    listening=$(printf ':(%04X|%04X|%04X) 0+:0000 0A' "$grpc_port" "$metrics_port" "$master_port")
    grep -Eqs "$listening" /proc/net/tcp /proc/net/tcp6
}

# Only the daemon's own log can say why it did not start.
give_up() {
    echo "The daemon does not answer at $EVICTD_ADDRESS. Its log ends:" >&2
    tail -n 5 "$folder/evictd.log" >&2
    exit 1
}

# Returns 1 if a job that started at the same moment got the ports first.
start_daemon() {
    export EVICTD_ADDRESS=$head:$grpc_port
    evictd serve --listen=0.0.0.0:"$grpc_port" --metrics-listen=0.0.0.0:"$metrics_port" \
        --tls-cert="$folder/credentials/tls.crt" --tls-key="$folder/credentials/tls.key" \
        --operator-token-file="$folder/credentials/operator-token" \
        --state-file="$folder/state.json" 2>>"$folder/evictd.log" &
    local daemon=$! deadline=$((SECONDS + 60))
    until evictd status >/dev/null 2>&1; do
        if ! kill -0 "$daemon" 2>/dev/null; then
            ports_are_taken || give_up
            return 1
        fi
        ((SECONDS <= deadline)) || give_up
        sleep 0.2
    done
}

# Jobs that share a node each take the first free slot. A daemon's ports thus reserve torchrun's too.
for ((slot = 0; ; slot++)); do
    if ((slot == 100)); then
        echo "$head has no free ports for another job, among the 100 from each of 7451, 9451 and 29500." >&2
        exit 1
    fi
    grpc_port=$((7451 + slot)) metrics_port=$((9451 + slot)) master_port=$((29500 + slot))
    if ! ports_are_taken && start_daemon; then
        break
    fi
done

# For a file_sd_config in Prometheus, which cannot guess the node or the port.
mkdir -p "$(dirname "$target")"
printf '[{"targets": ["%s"], "labels": {"app": "evictd", "job": "%s"}}]\n' \
    "$head:$metrics_port" "$EVICTD_JOB" >"$target"
printf 'export EVICTD_ADDRESS=%q EVICTD_TLS_CA=%q EVICTD_TOKEN_FILE=%q\n' \
    "$EVICTD_ADDRESS" "$EVICTD_TLS_CA" "$folder/credentials/operator-token" >"$folder/operator.env"
echo "To watch or step in: source $folder/operator.env && evictd status --watch"

# shellcheck disable=SC2016 # each node expands its own SLURM_NODEID
srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --master-addr="$head" --master-port="$master_port" "$@"
