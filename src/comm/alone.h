// The communicator of a process that steps by itself.
#pragma once

#include <halfstep/communicator.h>

namespace halfstep {

class Alone final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  /// The only slot is this rank's own.
  void all_gather(const Slots& /*slots*/) override {}
};

}  // namespace halfstep
