// Device memory is mapped with no access, and opened only while a kernel or copy runs.
#pragma once

#include <cstddef>

namespace emulator {

void fill_with_garbage(void* memory, std::size_t bytes);

/// Whether this is host memory that no device can reach.
bool is_pageable(const void* address);

/// A copy that happens now, for work that is running. Either side may be a device's.
void copy_now(void* to, const void* from, std::size_t bytes);
/// The device that holds this address, or -1 for pinned memory and -2 for any other.
int owner_of(const void* address);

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
