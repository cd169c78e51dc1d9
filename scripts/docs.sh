#!/usr/bin/env bash
# docs.sh [--check]: regenerates docs/reference/python.md and builds the manual into build/site.
# With --check, it fails if that page is out of date instead of rewriting it.
source "$(dirname "$0")/common.sh"

need_docs_tools
python scripts/python_reference.py "$@"

# The pages keep their places in the repository, so one relative link works on GitHub and here.
rm -rf build/manual
mkdir -p build/manual
cp -R README.md CHANGELOG.md CONTRIBUTING.md docs scripts/site.css build/manual
NO_MKDOCS_2_WARNING=1 python -m mkdocs build --strict
echo "To read the manual at http://127.0.0.1:8000: python3 -m http.server -b 127.0.0.1 -d build/site"
