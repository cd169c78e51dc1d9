#!/usr/bin/env bash
# The examples in the manual of release 0.1 still run and compile.
source "$(dirname "$0")/../common.sh"

install_requirements requirements-trainers.txt --shared ||
  skip "requirements-trainers.txt could not be installed"
status=0
pytest -rsf tests/slow/manual "$@" || status=$?
# pytest's status is 5 if it collected no test.
((status != 5)) || skip "the git history does not reach back to release 0.1"
exit "$status"
