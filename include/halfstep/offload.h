// Where an optimizer keeps what does not fit beside the model.
#pragma once

#include <cstdint>
#include <string>

namespace halfstep {

/// Keeps the state of GPU parameters on the host, where the CPU updates it. For parameters on the
/// CPU only `path` has an effect. With `gradients` or `overlap` the CPU also takes the decision, so
/// the live loss scale and EMA rate are on the host.
struct Offload {
  /// Keep gradients on the host too: see `Optimizer::offload_gradient`. ZeRO keeps its means there.
  bool gradients = false;
  /// `step` returns after the decision. Call `Optimizer::wait` before you use a weight or state.
  bool overlap = false;
  /// A folder, in which the state lives in a scratch file with no name. Empty for memory.
  std::string path{};
  /// The most state from `path` that is in memory, and the most gradients that wait on the GPU.
  std::int64_t window_bytes = std::int64_t{256} << 20;

  static constexpr std::int64_t kLeastWindowBytes = std::int64_t{8} << 20;
};

/// Throws ArgumentError for a value out of range.
void validate(const Offload& offload);

}  // namespace halfstep
