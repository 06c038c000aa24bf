#!/bin/bash
# One node on one GPU. htcondor.sub brings tidegate and nodes.token into the job's folder.
set -euo pipefail

image=/cvmfs/images.example.org/tritonserver.sif
models=/cvmfs/models.example.org

# With `exec`, the signal to leave reaches the node, which drains before it stops Triton.
exec ./tidegate join --gateway gateway.example.org:8004 --pool batch --token-file nodes.token \
    --idle 30m \
    -- apptainer exec --nv --bind "$models:/models:ro" "$image" \
    tritonserver --model-repository=/models
