// Prefetch addresses for torch's tensor metadata. A step evicts the caches, so without prefetching,
// inspecting a tensor is mostly waiting for memory. A wrong hint does no harm.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

#include "host.h"

namespace halfstep::python {

/// How many tensors ahead the hints are fetched.
inline constexpr std::size_t kHintsAhead = 3;

template <std::size_t kMost>
class Hints {
 public:
  void add(const void* address) {
    const auto line = [](const void* at) { return reinterpret_cast<std::uintptr_t>(at) / 64; };
    const bool known = count_ > 0 && line(addresses_[count_ - 1]) == line(address);
    if (count_ < kMost && address != nullptr && !known) addresses_[count_++] = address;
  }

  [[nodiscard]] bool empty() const { return count_ == 0; }

  /// Adds an object of up to 64 bytes, which may span two cache lines.
  void add_object(const void* start) {
    if (start == nullptr) return;
    add(start);
    add(static_cast<const char*>(start) + 63);
  }

  /// Adds a plain Tensor or Parameter. Set `with_autograd` if its `grad` or version will be read.
  void add_tensor(nanobind::handle tensor, bool with_autograd, const Host& host) {
    add_object(tensor.ptr());
    const auto* words = static_cast<void* const*>(PyLong_AsVoidPtr(host.address_of(tensor).ptr()));
    if (words == nullptr) nanobind::raise_python_error();
    // A TensorImpl spans some cache lines, and points to its storage, autograd's part and version.
    for (const int word : {0, 8, 16, 21}) add(static_cast<const void*>(words + word));
    add_object(words[2]);
    if (!with_autograd) return;
    add_object(words[3]);
    add(words[5]);
  }

  void fetch() const {
    for (std::size_t i = 0; i < count_; ++i) __builtin_prefetch(addresses_[i]);
  }

 private:
  std::size_t count_ = 0;
  std::array<const void*, kMost> addresses_{};
};

}  // namespace halfstep::python
