#!/usr/bin/env bash
# `sbatch ddp.sbatch`, from this folder. Ray runs beside the trainers on the job's own nodes, and ends with it.
#SBATCH --job-name=raycompile-ddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
others=$((SLURM_JOB_NUM_NODES - 1))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAYCOMPILE_ADDRESS=$head:6379

# --overlap lets the steps share the nodes' cores.
srun --overlap --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port=6379 --block &
for _ in {1..30}; do
    ray health-check --address="$RAYCOMPILE_ADDRESS" 2>/dev/null && break
    sleep 2
done
if ((others)); then
    srun --overlap --nodes=$others --ntasks=$others --exclude="$head" ray start --address="$RAYCOMPILE_ADDRESS" --block &
fi

srun --overlap torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$head:29500" ddp.py
