#!/usr/bin/env bash
# Starts the same command on every worker of a TPU VM, detached from the connection.
# Usage: scripts/run_on_tpu_vm.sh TPU_NAME ZONE --config=reptile --workdir=gs://BUCKET/run ...
set -euo pipefail
[ $# -ge 3 ] || { echo "Usage: $0 TPU_NAME ZONE FLAG..." >&2; exit 2; }
name=$1 zone=$2
shift 2

# Only host 0 writes the compilation cache, so the workers need a shared directory.
cache_directory=${JAX_COMPILATION_CACHE_DIR:-}
for flag in "$@"; do
  if [[ -z $cache_directory && $flag == --workdir=gs://* ]]; then
    workdir=${flag#--workdir=}
    cache_directory=${workdir%/}/compiled
  fi
done
environment=${cache_directory:+JAX_COMPILATION_CACHE_DIR=$(printf %q "$cache_directory")}

gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="\
$environment nohup ~/robustqa-env/bin/robustqa $(printf '%q ' "$@")>> robustqa.log 2>&1 < /dev/null &"
echo "Started. Each worker logs to ~/robustqa.log."
