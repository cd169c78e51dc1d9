#!/usr/bin/env bash
# run_suite.sh SUITE [NAME...]: runs every script in scripts/SUITE/, or the named ones.
# To add a test or a check, put a script in that folder.
source "$(dirname "$0")/common.sh"

folder="scripts/$1"
shift
mapfile -t available < <(basename -s .sh "$folder"/*.sh)
names=("$@")
if ((${#names[@]} == 0)); then
  # The quick linters come first, so that a slip shows in seconds.
  quick='ruff|clang-format|shellcheck|layers|mypy'
  mapfile -t names < <(printf '%s\n' "${available[@]}" | grep -xE "$quick" || true)
  mapfile -t -O "${#names[@]}" names < <(printf '%s\n' "${available[@]}" | grep -vxE "$quick")
fi
for name in "${names[@]}"; do
  [[ -f "$folder/$name.sh" ]] || die "no '$name' in $folder. Choose from: ${available[*]}"
done

trap 'exit 130' INT
summary=()
failed=0
for name in "${names[@]}"; do
  printf '\n== %s\n' "$name"
  start=$SECONDS
  status=0
  bash "$folder/$name.sh" || status=$?
  case "$status,${CI:-}" in
    0,*) result="passed" ;;
    "$NOT_APPLICABLE",*) result="not for this machine" ;;
    "$TOOL_MISSING",true) result="FAILED: a tool is missing" failed=1 ;;
    "$TOOL_MISSING",*) result="skipped: a tool is missing" ;;
    *) result="FAILED" failed=1 ;;
  esac
  summary+=("$(printf '%-14s %4d s  %s' "$name" $((SECONDS - start)) "$result")")
done

printf '\n== summary\n'
printf '%s\n' "${summary[@]}"
exit "$failed"
