// The communicator of a process that steps by itself.
#pragma once

#include <halfstep/communicator.h>

#include <algorithm>

namespace halfstep {

class Alone final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  /// The only slot is this rank's own, wherever it lies.
  void all_gather(const Slots& /*slots*/) override {}
  void all_to_all(const Pieces& pieces) override {
    std::copy_n(static_cast<const char*>(pieces.send), pieces.send_bytes[0],
                static_cast<char*>(pieces.receive));
  }
};

}  // namespace halfstep
