// Device memory is mapped with no access, and opened only while a kernel or copy runs.
#pragma once

#include <cstddef>

namespace emulator {

void fill_with_garbage(void* memory, std::size_t bytes);

/// Whether this is host memory that no device can reach.
bool is_pageable(const void* address);

/// Opens all of one device's memory for its lifetime.
class DeviceAccess {
 public:
  explicit DeviceAccess(int device);
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;

 private:
  int device_;
};

}  // namespace emulator
