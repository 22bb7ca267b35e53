#!/usr/bin/env bash
# Start a cluster of two nodes on this machine, check it, and compile on it.
# On two machines, run one `ray start` on each, without --node-ip-address and --block.
set -euo pipefail
set -m # Each node gets a process group of its own, so that it can be ended whole.

RAY_TMPDIR=$(mktemp -d /tmp/ray.XXXX)
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_TMPDIR RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
nodes=()
trap 'disown -a; kill -KILL -- "${nodes[@]}"; rm -rf "$RAY_TMPDIR"' EXIT

# Starts a node, and waits until it is up.
node() {
    local log=$RAY_TMPDIR/node${#nodes[@]}.log
    PYTHONUNBUFFERED=1 ray start --block --object-store-memory=200000000 "$@" >"$log" 2>&1 </dev/null &
    nodes+=("-$!")
    until grep -qs "Ray runtime started" "$log"; do
        kill -0 $! 2>/dev/null || { cat "$log"; exit 1; }
        sleep 0.5
    done
}

export RAYCOMPILE_ADDRESS=127.0.0.2:${PORT:-6379}
node --head --node-ip-address=127.0.0.2 --port="${PORT:-6379}" --num-cpus=1
node --address="$RAYCOMPILE_ADDRESS" --node-ip-address=127.0.0.3 --num-cpus=2

raycompile doctor
python "$(dirname "$0")/quick_start.py"
raycompile status
