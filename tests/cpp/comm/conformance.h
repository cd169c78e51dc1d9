// The suite that every communicator passes. Each test program names those that it can run.
#pragma once

#include "support/target.h"

namespace halfstep::test {

using RankBody = std::function<void(const std::shared_ptr<Communicator>&, const Target&)>;

struct Transport {
  std::string name;
  /// Runs the body on each rank of this process, with a new communicator and the memory to use.
  std::function<void(const RankBody&)> run;
};

inline std::ostream& operator<<(std::ostream& out, const Transport& transport) {
  return out << transport.name;
}

std::vector<Transport> transports();

}  // namespace halfstep::test
