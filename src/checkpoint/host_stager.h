// Copies ranges of tensors, on any device and with any strides, to and from host memory.
#pragma once

#include <array>
#include <functional>
#include <map>

#include "backend/device_ops.h"

namespace halfstep::checkpoint {

/// The elements handled at once, few enough to stay in cache between two passes over them.
inline constexpr i64 kBatch = i64{1} << 18;

/// The elements of a tensor from `first` on, read row-major.
struct ElementView {
  TensorView view;
  i64 first = 0;
};

/// One thread's staging memory: three lanes, each with room for one range at a time.
class HostStager {
 public:
  explicit HostStager(void* stream) : stream_(stream) {}

  /// Returns the range in host memory: in place if it is contiguous on the host, else a copy.
  const void* read(const ElementView& window, i64 first, i64 count, int lane);
  /// `begin_write` returns host memory to fill, and `end_write` copies that into the tensor.
  void* begin_write(const ElementView& window, i64 first, i64 count, int lane);
  void end_write(const ElementView& window, i64 first, i64 count, int lane);
  void* room(std::size_t bytes, int lane);

 private:
  struct Route {
    ChunkList list;
    void* adjacent;  // Null if the elements are not contiguous.
  };
  struct DeviceStaging {
    std::unique_ptr<DeviceOps> ops;
    std::shared_ptr<void> packed;
  };

  static Route route(const ElementView& window, i64 first, i64 count);
  DeviceStaging& on(Device device, bool packs);

  void* stream_;
  std::array<std::vector<double>, 3> lanes_;
  std::map<std::pair<DeviceType, int>, DeviceStaging> stagings_;
};

/// A HostStager for each thread.
class StagerPool {
 public:
  StagerPool(int threads, void* stream);
  /// Calls `work(job, stager)` for each job, and rethrows the first exception.
  void run(std::size_t jobs, const std::function<void(std::size_t, HostStager&)>& work);
  HostStager& stager() { return stagers_[0]; }

 private:
  std::vector<HostStager> stagers_;
};

}  // namespace halfstep::checkpoint
