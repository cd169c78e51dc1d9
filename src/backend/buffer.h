// A device's memory that is kept from one use to the next.
#pragma once

#include <memory>

#include "backend/device_ops.h"

namespace halfstep {

class Buffer {
 public:
  const std::shared_ptr<void>& at_least(std::size_t bytes, DeviceOps& ops) {
    if (!memory_ || bytes > bytes_) {
      if (memory_) ops.finish();  // A kernel may still read the old memory.
      *this = {};
      memory_ = ops.allocate(bytes);
      bytes_ = bytes;
    }
    return memory_;
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace halfstep
