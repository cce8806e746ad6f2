#!/usr/bin/env bash
# sbatch deploy/slurm.sh --experiment cifar10 --datadir data --model_dir runs/a
#
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
# RDMA pins the buffers that it sends, so the ranks must not inherit the login node's limit on locked memory.
#SBATCH --propagate=NONE

# Before the time limit this shell gets USR1, and passes it to the ranks, which save and exit 75. At a scancel or a
# pre-emption they get TERM and do the same; this shell gets it too, and must outlive them.
out_of_time=0 terminated=0
trap 'out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap terminated=1 TERM

# Not mpirun, which answers a TERM by killing its ranks within half a second. srun does not inherit
# --cpus-per-task. It runs in the background, since a trap waits for a command in the foreground.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" trainer "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
code=$?

# A rank was lost if the trainer says so, or srun reports a signal or a lack of memory. Slurm's own count of
# restarts includes those for the time limit.
losses=.lockstep-losses-$SLURM_JOB_ID
lost_a_rank=0
if ((code == 69 || code > 128)); then
  echo "$code" >>"$losses"
  lost_a_rank=$(($(wc -l <"$losses") <= 20))
fi
# A cancelled job stays so, and a pre-empted one is Slurm's to requeue. Their TERM may not have come yet.
state=$(squeue -h -j "$SLURM_JOB_ID" -o %T)
if (((lost_a_rank || (code == 75 && out_of_time)) && !terminated)) && [[ ${state:-RUNNING} == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
else
  rm -f "$losses"
fi
exit "$code"
