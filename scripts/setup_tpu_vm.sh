#!/usr/bin/env bash
# Installs this checkout's HEAD commit on every worker of a TPU VM.
# Usage: scripts/setup_tpu_vm.sh TPU_NAME ZONE
set -euo pipefail
[ $# -eq 2 ] || { echo "Usage: $0 TPU_NAME ZONE" >&2; exit 2; }
temporary_directory=$(mktemp -d)
trap 'rm -r "$temporary_directory"' EXIT
archive=$temporary_directory/robustqa_jax.tar
git -C "$(dirname "$0")/.." archive --output="$archive" HEAD

# `scp --worker=all` requires gcloud's key in an SSH agent. The first connection creates the key.
gcloud compute tpus tpu-vm ssh "$1" --zone="$2" --worker=0 --command=true
# shellcheck disable=SC2016  # The agent's shell expands these.
ssh-agent sh -c 'ssh-add "$HOME/.ssh/google_compute_engine" && exec "$@"' sh \
  gcloud compute tpus tpu-vm scp "$archive" "$1": --zone="$2" --worker=all

# uv installs the Python of .python-version. Unlike `pip --user`, `pip --target` is allowed in an
# externally managed Python (PEP 668), as on Ubuntu 24.04.
# shellcheck disable=SC2016  # The workers expand these.
gcloud compute tpus tpu-vm ssh "$1" --zone="$2" --worker=all --command='
  set -e
  build=$(mktemp -d)
  mkdir "$build/source"
  tar -xf robustqa_jax.tar -C "$build/source"
  python3 -m pip install --quiet --target="$build/uv" uv
  "$build/uv/bin/uv" venv --clear --python="$(cat "$build/source/.python-version")" ~/robustqa-env
  "$build/uv/bin/uv" pip install --python ~/robustqa-env "$build/source[tpu]"
  rm -r "$build" robustqa_jax.tar'
