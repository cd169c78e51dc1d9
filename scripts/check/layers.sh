#!/usr/bin/env bash
# A folder of src/ includes only from itself and those above it in docs/architecture.md's table.
source "$(dirname "$0")/../common.sh"

# shellcheck disable=SC2016 # The backticks are Markdown's.
mapfile -t folders < <(sed -n 's/^| `src\/\([a-z_]*\)` |.*/\1/p' docs/architecture.md)
for folder in src/*/; do
  [[ " ${folders[*]} " == *" $(basename "$folder") "* ]] || die "docs/architecture.md lacks $folder"
done

status=0
# refuse FOLDER ALLOWED: prints the includes that name a folder outside the pattern ALLOWED.
refuse() {
  if grep -rnE '^ *# *include *"' "$1" | grep -vE "include *\"($2)/[^.]"; then status=1; fi
}

allowed=halfstep
refuse include "$allowed"
for folder in "${folders[@]}"; do
  allowed+="|$folder"
  refuse "src/$folder" "$allowed"
done
((status == 0)) || die "these includes go against the order of folders in docs/architecture.md"
