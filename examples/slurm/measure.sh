#!/usr/bin/env bash
# Measures a server from ten Slurm tasks at once, and merges their results.
#
#   measure.sh triton.example.org:8001 laboratory
set -euo pipefail
target=$1 site=$2
# Tasks that are scheduled later than this start at once, and the merge warns of it.
start=$(($(date +%s) + 300))
mkdir "results-$start"
cd "results-$start"

printf -v run 'loadgen run -u %q --site %q --start-at %s' "$target" "$site" "$start"
# shellcheck disable=SC2016 # Each task expands its own number.
run+=' --preset cms-deepmet --jobs 50 --duration 5m --seed $SLURM_ARRAY_TASK_ID --json $SLURM_ARRAY_TASK_ID.json'
tasks=$(sbatch --parsable --array=1-10 --time=15 --wrap "$run")
sbatch --dependency="afterany:${tasks%%;*}" --time=5 \
    --wrap 'loadgen merge [0-9]*.json --json all.json --html all.html'
