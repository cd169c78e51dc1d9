// One collective, or one group of sends and receives, on its way through a stream.
//
// It sends one message to each rank that it involves, and ends when it has one from each. Two
// devices number their messages across all communicators, so ranks that issue their calls in
// different orders, or with different sizes, find the wrong message and stop the program.
#pragma once

#include <nccl.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "../streams.h"

namespace emulator::nccl {

struct Comm {
  std::string name;                  ///< A path, and the start of its files' paths.
  std::vector<std::string> members;  ///< "process.device" of each rank.
  int rank;
  int device;
  int splits = 0;
  bool aborted = false;
  ncclResult_t error = ncclSuccess;
  Point last{};  ///< NCCL runs a communicator's calls in turn, whatever their streams.
  std::vector<double> factors{};  ///< Of the operators that multiply before they sum.
};

struct Span {
  void* data;
  std::size_t bytes;
};

/// What an operation has to do with one rank, which may be its own.
struct Link {
  std::vector<Span> sent{};
  std::vector<Span> received{};
};

struct Operation {
  std::shared_ptr<Comm> comm;
  cudaStream_t stream;
  std::string call;  ///< All that ranks must agree on, beside the sizes.
  std::map<int, Link> links{};
  /// Applied to the bytes that leave.
  std::function<void(std::string&)> prepare{};
  /// If set, it gets all that arrives in the order of ranks, and its result is what is received.
  std::function<std::string(const std::vector<std::string>&)> reduce{};
};

/// Queues it. The caller holds the emulator's lock.
cudaError_t issue(Operation operation);

}  // namespace emulator::nccl

struct ncclComm {
  std::shared_ptr<emulator::nccl::Comm> shared;
};
