// Device operations outside the step. A GPU only queues the calls that return nothing to the host.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/work.h"
#include "math/copy.h"
#include "math/normal.h"

namespace halfstep {

/// At most kChunk elements of a tensor.
struct TensorChunk {
  Operand tensor;
  i64 first;
  i64 count;
  i64 place;    ///< The first element's index in a packed buffer, or in the unsplit tensor.
  i32 tag = 0;  ///< See `pack`, `add_copy` and `wide_mean` for the meaning.
};

/// Appends `whole` as chunks of at most kChunk, none of whose places cross a multiple of 2^32.
inline void add_chunks(std::vector<TensorChunk>& chunks, TensorChunk whole) {
  while (whole.count > 0) {
    const i64 to_border = (i64{1} << 32) - (whole.place & 0xFFFFFFFF);
    const i64 count = smaller(smaller(whole.count, kChunk), to_border);
    chunks.push_back({whole.tensor, whole.first, count, whole.place, whole.tag});
    whole.first += count;
    whole.count -= count;
    whole.place += count;
  }
}

struct ChunkList {
  std::vector<TensorChunk> chunks{};
  std::vector<StridedLayout> layouts{};
  int threads = 0;
  std::vector<Operand> sources{};  ///< The source tensors of `copy`.
};

struct Start {
  Operand tensor;
  i64 first;
};

/// Appends a copy. Each chunk's tag is its source's index, and its place is within that source.
inline void add_copy(ChunkList& list, const Start& to, const Start& from, i64 count) {
  add_chunks(list.chunks,
             {to.tensor, to.first, count, from.first, static_cast<i32>(list.sources.size())});
  list.sources.push_back(from.tensor);
}

/// Arrays of one dtype that lie `stride` elements apart, and what to divide their sum by.
struct Parts {
  const void* data;
  DType dtype;
  int count;
  i64 stride;
  int divisor;
  /// On the host, part `own_part` may lie elsewhere. Then this is its element at place 0.
  const void* own = nullptr;
  int own_part = -1;
};

/// What `measured_mean` found.
struct MeasuredMeans {
  std::vector<math::Totals> totals;  ///< The `sum` and `largest` of each chunk's new values.
  std::vector<math::Faults> faults;  ///< For each chunk, the NaNs and infinities of each part.
};

/// A future for bytes requested earlier. Calling it waits until they have arrived.
using Later = std::function<std::string()>;

inline Later at_hand(const void* from, std::size_t bytes) {
  return [copy = std::string(static_cast<const char*>(from), bytes)] { return copy; };
}

/// A point in a stream's work, like a CUDA event. Null where all work is done at once.
using Marker = std::shared_ptr<void>;

/// Host memory that a device's kernels reach too, at `on_device`.
struct MappedMemory {
  std::shared_ptr<void> host;
  void* on_device;
};

class DeviceOps {
 public:
  virtual ~DeviceOps() = default;

  virtual void set_stream(void* /*stream*/) {}
  [[nodiscard]] virtual void* stream() const { return nullptr; }
  /// Orders the stream after all earlier calls, and all later calls after the stream's work.
  virtual void join() {}
  /// Waits for all queued work.
  virtual void finish() {}
  /// The end of all work that is now on the stream.
  virtual Marker mark() { return nullptr; }
  /// Whether the stream's work is being recorded rather than run.
  virtual bool capturing() { return false; }

  /// The memory is not zeroed.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  virtual MappedMemory allocate_mapped(std::size_t bytes) {
    const auto memory = allocate(bytes);
    return {memory, memory.get()};
  }
  virtual void clear(void* memory, std::size_t bytes) = 0;
  virtual void upload(void* to, const void* from, std::size_t bytes) = 0;
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;
  virtual Later download_later(const void* from, std::size_t bytes) { return at_hand(from, bytes); }

  /// Copies the chunks to their places. A tensor that is not present gives zeros. With `faults`, it
  /// adds each chunk's NaNs and infinities to `faults[tag]`.
  virtual void pack(const ChunkList& list, void* packed, math::Faults* faults) = 0;
  virtual void unpack(const ChunkList& list, const void* packed) = 0;
  /// Runs the copies that `add_copy` has listed.
  virtual void copy(const ChunkList& list, math::Copy how, double factor) = 0;
  virtual u64 fingerprint(const ChunkList& list) = 0;
  /// Each chunk's place is its index in the unsplit tensor.
  virtual void fill_normal(const ChunkList& list, math::Normal normal) = 0;
  /// `parts` holds `ranks` arrays of `count` elements.
  virtual void mean(const void* parts, int ranks, i64 count, DType dtype, void* out,
                    int threads) = 0;
  /// Writes the mean of the parts at each chunk's place to its tensor, which must be contiguous and
  /// have the parts' `real_dtype`. Where the tag is 1, the mean is added instead.
  virtual void wide_mean(const Parts& parts, const ChunkList& means) = 0;
  /// As `wide_mean`. The host also measures each chunk while it is in the cache. A GPU would have
  /// to be waited for, and returns nothing.
  virtual MeasuredMeans measured_mean(const Parts& parts, const ChunkList& means,
                                      math::NormKind /*kind*/) {
    wide_mean(parts, means);
    return {};
  }
};

/// A device's memory that is kept from one use to the next.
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

/// Throws as `make_backend` does.
std::unique_ptr<DeviceOps> make_device_ops(Device device, const Allocator& allocator);

/// The caller numbers the slots from 0 up, and uses them again.
class DeviceClock {
 public:
  virtual ~DeviceClock() = default;

  /// Notes when the work now on `stream` ends, and never waits. False if the stream is being
  /// captured, so that there is no such moment.
  virtual bool mark(std::size_t slot, void* stream) = 0;
  /// Waits until both marks have been reached.
  virtual double seconds_between(std::size_t earlier, std::size_t later) = 0;
};

}  // namespace halfstep
