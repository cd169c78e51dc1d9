#!/usr/bin/env bash
# A folder of src/, or a part of the package, uses only those above it in docs/architecture.md.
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

# shellcheck disable=SC2016
mapfile -t parts < <(sed -n 's/^| `halfstep\.\([a-z_]*\)` |.*/\1/p' docs/architecture.md)
python scripts/check_imports.py "${parts[@]}" || status=1
((status == 0)) || die "these lines go against the order of the tables in docs/architecture.md"
