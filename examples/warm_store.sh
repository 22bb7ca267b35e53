#!/usr/bin/env bash
# Warm a store ahead of a deployment: `warm_store.sh [COMMAND...]`. The command compiles your model.
# Both halves run here. In earnest, run the first on a machine like those that will serve.
set -euo pipefail
(($#)) || set -- python "$(dirname "$0")/quick_start.py"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Graph entries belong to a namespace, by default the user's name. Both halves need the same.
export RAYCOMPILE_NAMESPACE=serving RAYCOMPILE_ADDRESS=local

echo "Ahead of time:"
RAYCOMPILE_STORE=$work/first TORCH_COMPILE_JOB_ID=example raycompile run --warm "$@"
raycompile cache export --store "$work/first" --job example "$work/store.tar"

echo "In the image's build:"
raycompile cache import --store "$work/second" "$work/store.tar"

echo "At start-up, with empty caches:"
export RAYCOMPILE_STORE=$work/second RAYCOMPILE_STORE_MODE=readonly RAYCOMPILE_ON_MISS=raise
TORCHINDUCTOR_CACHE_DIR=$work/empty raycompile run "$@"
