// Brings gradients from a GPU to the host while backward goes on. A thread of its own takes each
// through pinned buffers into pageable memory, and measures it there while it is in the cache.
//
// A gradient keeps its 16 bits until a second micro-batch is added to it. From then on that
// parameter's memory is float32, so that it is not allocated again in every step.
#pragma once

#include <halfstep/offload.h>

#include <deque>

#include "backend/cpu/kernels.h"
#include "offload/pinned_pool.h"
#include "offload/worker.h"

namespace halfstep::offload {

/// A range of a tensor, on the GPU or on the host.
struct Elements {
  Operand tensor;
  std::span<const StridedLayout> layouts;
  Range range;
};

class HostGradients {
 public:
  /// A gradient on the host. Its memory is used again once nobody else has it.
  struct Stored {
    std::shared_ptr<void> memory;
    Operand operand;
  };

  HostGradients(Device device, i64 window_bytes, double norm_type);

  /// Starts to copy `gradient` once the GPU has come to `ready`, and to add `sum` unless that is
  /// absent. Keeps `owner` meanwhile. Waits while more than the window is still to leave the GPU.
  Stored send(std::size_t parameter, const Elements& gradient, std::shared_ptr<void> owner,
              const Marker& ready, const Elements& sum, int threads);
  /// Waits for all gradients. Throws, now and from then on, if a copy has failed.
  void wait();
  /// After `wait`, the totals of the parameter's gradient. Null unless `send` made `gradient`.
  [[nodiscard]] const math::Totals* totals(std::size_t parameter, const Operand& gradient) const;
  /// Frees all memory that nobody else has.
  void release();
  [[nodiscard]] std::size_t buffer_bytes() const { return pool_.bytes(); }

 private:
  struct Slot : Stored {
    i64 count = 0;
    bool is_wide = false;
    math::Totals totals{};
  };
  struct Leaving {
    std::future<void> done;
    std::shared_ptr<void> owner;  // Released on the caller's thread, which may need Python's lock.
    std::size_t bytes;
  };
  struct Job {
    Operand gradient;
    std::vector<StridedLayout> layouts;
    Range range;
    Marker ready;
    Operand stored;
    math::Totals* totals;
    bool adds;
    int threads;
  };

  /// Gives the slot memory that the gradient can be written to, which has `sum` if that is present.
  void make_room(Slot& slot, const Elements& gradient, const Elements& sum, int threads);
  void end_oldest();
  void receive(const Job& job);
  void store(const Job& job, void* arrived, Range range);

  const cpu::Kernels& kernels_;
  std::size_t window_bytes_;
  math::NormKind kind_;
  PinnedPool pool_;
  std::deque<Slot> slots_;  // A deque, since jobs point into it while it grows.
  std::deque<Leaving> leaving_;
  std::size_t leaving_bytes_ = 0;
  std::exception_ptr failure_;
  Worker worker_;  // Last, so that its jobs end before the rest is destroyed.
};

}  // namespace halfstep::offload
