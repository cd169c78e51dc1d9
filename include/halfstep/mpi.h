// A communicator over MPI. Link halfstep::mpi.
#pragma once

#include <halfstep/communicator.h>
#include <mpi.h>

#include <chrono>
#include <memory>

namespace halfstep {

/// Collective. Duplicates `comm`, so the caller's messages and error handler are untouched. The
/// result takes host memory of any size, and calls MPI only from the thread that calls it.
/// A step runs threads of its own, so start MPI with at least MPI_THREAD_FUNNELED.
///
/// A call that has not ended after `timeout` throws CommunicationError, and so does every later
/// one. MPI cannot withdraw such a call, so end the job with MPI_Abort.
std::shared_ptr<Communicator> mpi_communicator(
    MPI_Comm comm, std::chrono::duration<double> timeout = std::chrono::minutes(10));

}  // namespace halfstep
