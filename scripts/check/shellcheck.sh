#!/usr/bin/env bash
# These scripts are free of lint.
source "$(dirname "$0")/../common.sh"

need_linters
shellcheck --external-sources --source-path=SCRIPTDIR .ci/run scripts/*.sh scripts/*/*.sh
