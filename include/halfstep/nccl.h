// A communicator over NCCL. Link halfstep::nccl.
#pragma once

#include <halfstep/communicator.h>
#include <nccl.h>

#include <chrono>
#include <memory>

namespace halfstep {

/// `comm`, blocking or not, lives on CUDA device `device`. It stays the caller's, and must outlive
/// the result. After a CommunicationError, end it with ncclCommAbort.
///
/// An exchange of GPU memory is only queued, so `timeout` cannot apply to it; an error that NCCL
/// reports is thrown by the next call. Host memory goes through the device, and there a call that
/// has not ended after `timeout` throws. A blocking `comm` connects its ranks inside NCCL, where no
/// timeout reaches: make it with `ncclConfig_t::blocking = 0` to cover that too.
std::shared_ptr<Communicator> nccl_communicator(
    ncclComm_t comm, int device, std::chrono::duration<double> timeout = std::chrono::minutes(10));

}  // namespace halfstep
