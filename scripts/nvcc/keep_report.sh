#!/usr/bin/env bash
# keep_report.sh FOLDER NVCC ARGUMENTS...: a compiler launcher that leaves ptxas's report and the
# cubins of each source in FOLDER/SOURCE/, where they still are after a build with nothing to do.
set -euo pipefail

reports="$1"
shift
for argument in "$@"; do
  [[ "$argument" != *.cu ]] || name="$(basename "$argument" .cu)"
done
folder="$reports/${name:?no .cu file among the arguments}"
rm -rf "$folder"
mkdir -p "$folder"

status=0
"$@" -Xptxas=-v --keep --keep-dir "$folder" 2>"$folder/report.txt" || status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$folder/report.txt" >&2 || true
find "$folder" -type f -not -name report.txt -not -name '*.cubin' -delete
exit "$status"
