#!/usr/bin/env bash
# The C++ tests.
source "$(dirname "$0")/../common.sh"

need_googletest
# Without MPI the other tests still run, and only then does this script count as skipped.
mpi=ON
(need_mpi) || mpi=OFF
cmake --preset dev --log-level=WARNING -DHALFSTEP_MPI="$mpi"
test_preset dev
[[ "$mpi" == ON ]] || skip "the tests under mpirun, since MPI is missing"
