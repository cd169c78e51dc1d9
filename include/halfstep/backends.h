// What this build can run on this machine.
#pragma once

#include <string>
#include <vector>

namespace halfstep {

struct Backends {
  std::string cpu;                         ///< The instruction set that a new optimizer would use.
  std::vector<std::string> cpu_available;  ///< The sets that this processor runs, fastest first.
  bool cuda = false;                       ///< CUDA is built in, and a GPU and driver are present.
  bool cuda_built = false;
  bool mpi = false;
  bool nccl = false;
};

/// Throws ArgumentError if the variable HALFSTEP_ISA names a set that is not available.
Backends backends();

/// The library's version, such as "0.2.0".
std::string version();

}  // namespace halfstep
