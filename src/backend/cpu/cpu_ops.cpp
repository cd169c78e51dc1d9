#include <atomic>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/staging.h"
#include "backend/cpu/threads.h"
#include "backend/device_ops.h"

namespace halfstep::cpu {
namespace {

int workers_for(const ChunkList& list) {
  i64 elements = 0;
  for (const TensorChunk& piece : list.chunks) elements += piece.count;
  return worker_count(list.threads, elements);
}

PartSpans spans_of(const Parts& parts, i64 place, i64 count) {
  const auto at_place = [&](const void* start) {
    return advanced(const_cast<void*>(start), place, size_of(parts.dtype));
  };
  return {{at_place(parts.data), count, parts.dtype},
          parts.stride,
          parts.count,
          parts.own_part,
          at_place(parts.own)};
}

ElementSpan span_of(const PartSpans& spans, int rank) {
  const auto [first, count, dtype] = spans.first;
  if (rank == spans.own_rank) return {spans.own, count, dtype};
  return {advanced(const_cast<void*>(first), rank * spans.stride, size_of(dtype)), count, dtype};
}

/// Calls `visit(staged, run, place, tag)` on runs of adjacent elements, on all threads.
template <class Visit>
void for_each_run(const ChunkList& list, const Visit& visit) {
  parallel_for(std::ssize(list.chunks), workers_for(list), [&](i64 index, int) {
    const TensorChunk& piece = list.chunks[index];
    const bool in_place = piece.tensor.strided == kContiguous &&
                          (list.sources.empty() || list.sources[piece.tag].strided == kContiguous);
    const i64 length = in_place ? kChunk : math::kBlock;
    for (i64 done = 0; done < piece.count; done += length) {
      const i64 count = smaller(length, piece.count - done);
      Staged staged(piece.tensor, list.layouts, piece.first + done, count);
      visit(staged, ElementSpan{staged.data(), count, piece.tensor.dtype}, piece.place + done,
            piece.tag);
    }
  });
}

class CpuOps final : public DeviceOps {
 public:
  explicit CpuOps(const Kernels& kernels) : kernels_(kernels) {}

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return allocate_host(bytes, Paging::on_write, 0);
  }
  void clear(void* memory, std::size_t bytes) override { std::memset(memory, 0, bytes); }
  void upload(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void download(void* to, const void* from, std::size_t bytes) override { upload(to, from, bytes); }

  void pack(const ChunkList& list, void* packed, math::Faults* faults) override {
    for_each_run(list, [&](const Staged&, const ElementSpan& run, i64 place, i32 tag) {
      const std::size_t size = size_of(run.dtype);
      void* to = static_cast<char*>(packed) + place * size;
      if (run.data == nullptr) {
        std::memset(to, 0, run.count * size);
        return;
      }
      if (faults != nullptr) check(run, faults[tag]);
      std::memcpy(to, run.data, run.count * size);
    });
  }

  void unpack(const ChunkList& list, const void* packed) override {
    for_each_run(list, [&](Staged& staged, const ElementSpan& run, i64 place, i32) {
      const std::size_t size = size_of(run.dtype);
      std::memcpy(staged.data(), static_cast<const char*>(packed) + place * size, run.count * size);
      staged.write_back();
    });
  }

  void copy(const ChunkList& list, math::Copy how, double factor) override {
    for_each_run(list, [&](Staged& staged, const ElementSpan& run, i64 place, i32 tag) {
      const Operand& source = list.sources[tag];
      const Staged from(source, list.layouts, place, run.count);
      kernels_.copy(staged.data(), run.dtype, {from.data(), run.count, source.dtype}, how, factor);
      staged.write_back();
    });
  }

  u64 fingerprint(const ChunkList& list) override {
    std::atomic<u64> sum = 0;
    for_each_run(list, [&](const Staged&, const ElementSpan& run, i64 place, i32) {
      sum.fetch_add(kernels_.fingerprint(run, place), std::memory_order_relaxed);
    });
    return sum;
  }

  void fill_normal(const ChunkList& list, math::Normal normal) override {
    for_each_run(list, [&](Staged& staged, const ElementSpan& run, i64 place, i32) {
      kernels_.fill_normal(staged.data(), run.count, run.dtype, place, normal);
      staged.write_back();
    });
  }

  void mean(const void* parts, int ranks, i64 count, DType dtype, void* out, int threads) override {
    const std::size_t size = size_of(dtype);
    parallel_for(divide_up(count, kChunk), worker_count(threads, count * ranks),
                 [&](i64 chunk, int) {
                   const i64 first = chunk * kChunk;
                   const ElementSpan run{static_cast<const char*>(parts) + first * size,
                                         smaller(kChunk, count - first), dtype};
                   kernels_.mean(run, count, ranks, advanced(out, first, size));
                 });
  }

  void wide_mean(const Parts& parts, const ChunkList& means) override {
    for_each_run(means, [&](const Staged& mean, const ElementSpan& run, i64 place, i32 adds) {
      kernels_.wide_mean(spans_of(parts, place, run.count), parts.divisor, mean.data(), adds != 0);
    });
  }

  MeasuredMeans measured_mean(const Parts& parts, const ChunkList& means,
                              math::NormKind kind) override {
    const std::size_t chunks = means.chunks.size();
    MeasuredMeans found{std::vector<math::Totals>(chunks),
                        std::vector<math::Faults>(chunks * parts.count)};
    parallel_for(std::ssize(means.chunks), workers_for(means), [&](i64 index, int) {
      const TensorChunk& chunk = means.chunks[index];
      const DType dtype = chunk.tensor.dtype;
      math::Totals totals{};
      // A block's parts and means fit the first-level cache.
      for (i64 done = 0; done < chunk.count; done += math::kBlock) {
        const i64 count = smaller(math::kBlock, chunk.count - done);
        const PartSpans spans = spans_of(parts, chunk.place + done, count);
        void* mean = advanced(chunk.tensor.data, chunk.first + done, size_of(dtype));
        kernels_.wide_mean(spans, parts.divisor, mean, chunk.tag != 0);
        const u64 largest = kernels_.measure({mean, count, dtype}, kind, totals.sum);
        totals.largest = larger(totals.largest, largest);
        // Only a mean that is not finite can have a part that is not.
        if (largest < math::magnitude_bits(math::kInfinity)) continue;
        for (int part = 0; part < parts.count; ++part) {
          check(span_of(spans, part), found.faults[index * parts.count + part]);
        }
      }
      found.totals[index] = totals;
    });
    return found;
  }

 private:
  /// Counts NaNs and infs. The run stays in the cache, so a copy after it costs no second read.
  void check(const ElementSpan& run, math::Faults& total) const {
    math::ExactSum unused{};
    const u64 largest = kernels_.measure(run, math::NormKind::infinity, unused);
    if (largest < math::magnitude_bits(math::kInfinity)) return;
    const math::Faults found = kernels_.count_faults(run, math::kInfinity);
    __atomic_fetch_add(&total.nans, found.nans, __ATOMIC_RELAXED);
    __atomic_fetch_add(&total.infs, found.infs, __ATOMIC_RELAXED);
  }

  const Kernels& kernels_;
};

}  // namespace

std::unique_ptr<DeviceOps> make_device_ops(const Kernels& kernels) {
  return std::make_unique<CpuOps>(kernels);
}

}  // namespace halfstep::cpu
