#!/bin/bash
# Runs a command with the capture, and a producer beside it. Start it once on each node.
# Job and node come from Slurm's variables. The exit code is the command's.

folder=$(mktemp -d "${TMPDIR:-/tmp}/rankwatch.XXXXXX") || exec "$@"
rankwatch tail "$folder/traces" --state-dir "$folder/state" --sidecar &
producer=$!

# Slurm signals every process of a step. This shell stays to clean up after them.
trap : TERM
rankwatch run --dir "$folder/traces" -- "$@"
code=$?

kill "$producer" 2>/dev/null
wait "$producer"
rm -rf "$folder"
exit "$code"
