#!/usr/bin/env bash
# Trains on one node or several, with one rank a GPU, for longer than the queue's time limit:
#
#   sbatch [--nodes=N] sample_configs/slurm/train.sbatch CONFIG [KEY=VALUE ...]
#
# Declare the checkpoint plugin, with run.dir on a file system that the nodes share. Shortly before
# the limit, the run is saved and the job goes back into the queue. After a failure, torchrun starts
# the ranks again. Either way, they carry on from the last checkpoint.
#
#SBATCH --job-name=hookloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# The warning, in seconds before the limit. Allow for one step and two saves.
#SBATCH --signal=USR1@300
set -uo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST") || exit
output=$(mktemp) || exit
trap 'rm -f "$output"' EXIT
trap : TERM  # After scancel, this shell and tee stay for as long as the ranks are saving.

# Slurm sends the warning to what srun has started. It kills torchrun unless --signals-to-handle
# names it. One node must not end the others, which may still be saving: hence --kill-on-bad-exit=0.
srun --kill-on-bad-exit=0 torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" \
  --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${nodes%%$'\n'*}:${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 12000))}" \
  --rdzv-id "$SLURM_JOB_ID" \
  --max-restarts 3 \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --shutdown-timeout 300 \
  -m hookloop train "$@" 2>&1 | (trap '' TERM; tee "$output")
status=$?

# torchrun exits with 1 after a signal, as after a failure. hookloop writes this line only once the
# checkpoint is durable, so a job that has failed, was cancelled or cannot save stays ended.
if grep -q 'paused at step [0-9]* (SIGUSR1)$' "$output"; then
  scontrol requeue "$SLURM_JOB_ID"
  exit
fi
exit "$status"
