#!/bin/bash
# One node on one GPU. It runs in the folder that it was submitted from, which has nodes.token.
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=4:00:00
#SBATCH --no-requeue
#SBATCH --output=node-%j.log
set -euo pipefail

image=/cvmfs/images.example.org/tritonserver.sif
models=/cvmfs/models.example.org

# With `exec`, the signal to leave reaches the node, which drains before it stops Triton.
exec tidegate join --gateway gateway.example.org:8004 --pool batch --token-file nodes.token \
    --idle 30m \
    -- apptainer exec --nv --bind "$models:/models:ro" "$image" \
    tritonserver --model-repository=/models
