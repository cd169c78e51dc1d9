// Carries ranges of tensors, on any device and with any strides, to and from host memory.
#pragma once

#include <array>
#include <functional>
#include <map>

#include "backend/tools.h"

namespace halfstep::checkpoint {

/// The elements that are handled at once. They stay in the cache between two passes over them.
inline constexpr i64 kBatch = i64{1} << 18;

/// The elements of a tensor from `first` on, read row-major.
struct Window {
  TensorView view;
  i64 first = 0;
};

/// One thread's. Its three lanes each have room for one range at a time.
class Porter {
 public:
  explicit Porter(void* stream) : stream_(stream) {}

  /// In place if they are adjacent on the host.
  const void* read(const Window& window, i64 first, i64 count, int lane);
  /// Where to put them, and then the call that takes them there.
  void* begin_write(const Window& window, i64 first, i64 count, int lane);
  void end_write(const Window& window, i64 first, i64 count, int lane);
  void* room(std::size_t bytes, int lane);

 private:
  struct Route {
    PieceList list;
    void* adjacent;  // Null if the elements are not.
  };
  struct Outfit {
    std::unique_ptr<Tools> tools;
    std::shared_ptr<void> packed;
  };

  static Route route(const Window& window, i64 first, i64 count);
  Outfit& on(Device device, bool packs);

  void* stream_;
  std::array<std::vector<double>, 3> lanes_;
  std::map<std::pair<DeviceType, int>, Outfit> outfits_;
};

/// Threads with a porter each.
class Crew {
 public:
  Crew(int threads, void* stream);
  /// Calls `work(job, porter)` for each job, and throws what the first of them throws.
  void run(std::size_t jobs, const std::function<void(std::size_t, Porter&)>& work);
  Porter& porter() { return porters_[0]; }

 private:
  std::vector<Porter> porters_;
};

}  // namespace halfstep::checkpoint
