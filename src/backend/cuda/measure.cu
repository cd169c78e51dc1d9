// The measure pass, in the order of math/norm.h and so with the CPU's bits.
//
// A warp takes a chunk. Four threads take each of its eight blocks, and each of those holds eight
// of the block's 32 lanes, so that its loads are 16 bytes wide.
#include <type_traits>

#include "backend/cuda/device.cuh"

namespace halfstep::cuda {
namespace {

using math::kBlock;
using math::kLimbs;
using math::kSumLanes;
using math::NormKind;

constexpr int kSumThreads = kSumLanes / kPack;
constexpr int kBlocksPerMultiprocessor = 3;  // With four blocks, the sums spill on sm_80.
static_assert(kChunk == kBlock * (kWarp / kSumThreads) && kLimbs <= kWarp);

/// The largest magnitude so far. Up to float32 it is kept in 32 bits, which is twice as fast.
template <class T>
struct Largest {
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Bits = std::conditional_t<std::is_same_v<T, double>, u64, u32>;

  /// Returns the element's magnitude.
  __device__ __forceinline__ Wide note(const T* element) {
    const Bits magnitude = bit_cast<Bits>(math::Lanes<Wide>::load(element)) & (~Bits{0} >> 1);
    bits = larger(bits, magnitude);
    return bit_cast<Wide>(magnitude);
  }
  __device__ __forceinline__ u64 magnitude() const {
    return math::magnitude_bits(bit_cast<Wide>(bits));
  }

  Bits bits = 0;
};

// Most cards run float64 at a 64th of float32's rate, conversions included. So a magnitude is
// widened by moving its bits, and an element costs one fused multiply-add. The product is exact,
// so the sum has the bits of the CPU's separate multiplication and addition.

constexpr u32 kBiasGap = 1023 - 127;

/// The double with the digits of `x`, a `T`'s magnitude, and its exponent field plus `raised`.
template <class T>
__device__ __forceinline__ double with_fields_of(float x, u32 raised) {
  const auto bits = bit_cast<u32>(x);
  const u32 low = sizeof(T) == 2 ? 0 : bits << 29;
  return bit_cast<double>(u64{(bits >> 3) + (raised << 20)} << 32 | low);
}

/// x / 2^896, also for zero and subnormals. Infinity and NaN come out finite, which does no harm:
/// `math::norm_of` then goes by the largest magnitude alone.
template <class T>
__device__ __forceinline__ double scaled_down(float x) {
  return with_fields_of<T>(x, 0);
}

/// x * 2^896. Zero gives some finite number, which `scaled_down`'s zero cancels.
template <class T>
__device__ __forceinline__ double scaled_up(float x) {
  const bool subnormal = !std::is_same_v<T, math::Half> && x < 0x1P-126F;
  return subnormal ? with_fields_of<T>(x * 0x1P32F, 2 * kBiasGap - 32)
                   : with_fields_of<T>(x, 2 * kBiasGap);
}

/// Adds an element's term of the norm to a sum.
template <NormKind kKind>
struct Term {
  template <class T, class Wide>
  __device__ __forceinline__ void add(double& sum, Wide magnitude) const {
    if constexpr (kKind == NormKind::other) {
      sum += math::relative_power(magnitude, largest, p);
    } else if constexpr (kKind == NormKind::infinity) {
      return;
    } else if constexpr (std::is_same_v<T, double>) {
      sum += kKind == NormKind::two ? magnitude * magnitude : magnitude;
    } else {
      const double factor = kKind == NormKind::two ? scaled_up<T>(magnitude) : 0x1P896;
      sum = math::Lanes<double>::fma(scaled_down<T>(magnitude), factor, sum);
    }
  }

  double largest;  // These two serve only the kind `other`.
  double p;
};

/// Returns the sum of the terms of a block that four threads share. The whole warp must call this.
template <class T, bool kPlain, NormKind kKind>
__device__ __forceinline__ double sum_block(const Elements<T, kPlain>& block, int count,
                                            u64& largest, const Term<kKind>& term) {
  // Enough loads in flight to cover the memory's latency. Powers take longer than their loads.
  constexpr int kRows = kKind == NormKind::other ? 1 : 8 / static_cast<int>(sizeof(T));
  double lanes[kPack] = {};
  Largest<T> top;
  int i = static_cast<int>(threadIdx.x % kSumThreads) * kPack;
  const T* data = block.data + block.first;
  const bool aligned = is_wide_aligned(data);
  if (block.strided == nullptr && (aligned || kRows > 1)) {
#pragma unroll 1
    for (; i + (kRows - 1) * kSumLanes + kPack <= count; i += kRows * kSumLanes) {
      Words<T> rows[kRows];
      load_together(aligned || kRows == 1, [&]<class Aligned>(Aligned) {
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          rows[r] = load_pack<Aligned::value>(data + i + r * kSumLanes);
      });
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Pack<T> row = held_packed(rows[r]);
#pragma unroll
        for (int k = 0; k < kPack; ++k) term.template add<T>(lanes[k], top.note(row.at + k));
      }
    }
  }
#pragma unroll 1
  for (; i < count; i += kSumLanes) {
#pragma unroll
    for (int k = 0; k < kPack; ++k) {
      if (i + k < count) term.template add<T>(lanes[k], top.note(block.at(i + k)));
    }
  }
  largest = top.magnitude();

#pragma unroll
  for (int k = 0; k < kPack; ++k) {
    lanes[k] += __shfl_xor_sync(kWholeWarp, lanes[k], 2);
    lanes[k] += __shfl_xor_sync(kWholeWarp, lanes[k], 1);
  }
  return math::fold_lanes<kPack>(lanes);
}

/// A warp's partial totals for one group. They go to global memory only when the group changes,
/// since atomics from the whole GPU on so few addresses would queue up.
struct Gathered {
  __device__ __forceinline__ void add(double block_sum) const {
    if (threadIdx.x % kSumThreads != 0 || !math::fits_exact_sum(block_sum)) return;
    const math::LimbParts cut = math::cut_into_limbs(block_sum);
#pragma unroll
    for (int i = 0; i < 3; ++i) atomicAdd(&limbs[cut.first + i], Counter{cut.parts[i]});
  }

  /// Adds these totals to `totals`, if not null, and resets them. The whole warp must call this.
  __device__ __forceinline__ void flush(math::Totals* totals) {
    const unsigned lane = threadIdx.x % kWarp;
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      largest = larger(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
      largest_seen = larger(largest_seen, __shfl_xor_sync(kWholeWarp, largest_seen, distance));
    }
    __syncwarp();
    if (lane < kLimbs) {
      if (totals != nullptr && limbs[lane] != 0) {
        atomicAdd(as_counter(&totals->sum.limbs[lane]), limbs[lane]);
      }
      limbs[lane] = 0;
    }
    if (lane == 0 && totals != nullptr && largest_seen != 0) {
      atomicMax(as_counter(&totals->largest), largest);
      atomicMax(as_counter(&totals->largest_seen), largest_seen);
    }
    largest = largest_seen = 0;
    __syncwarp();
  }

  Counter* limbs;  // Points to shared memory.
  Counter largest = 0;
  Counter largest_seen = 0;
};

/// The whole warp must call this.
__device__ void write_header(const StepArgs& args) {
  // A stale graph's learning rates may lie in memory that has been freed.
  const bool stale = args.epoch != args.resident->epoch;
  const int groups = stale || args.header.refusal != math::Refusal::none ? 0 : args.settings.groups;
  u32 bad_lr = 0;
  for (int g = static_cast<int>(threadIdx.x); g < groups; g += kWarp) {
    const double lr = with_lr_from({}, args.lr_sources[g]).lr;
    if (!(lr >= 0 && lr <= math::kLargestFloat)) bad_lr = 1;
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    bad_lr |= __shfl_xor_sync(kWholeWarp, bad_lr, distance);
  }
  if (threadIdx.x != 0) return;

  math::Refusal refusal = bad_lr != 0 ? math::Refusal::bad_lr : args.header.refusal;
  if (stale) {
    refusal = math::Refusal::stale_graph;
    ++args.resident->stale_replays;
  }
  math::RankHeader& header = *math::header_of(args.slots, args.settings, args.settings.rank);
  header = args.header;
  header.refusal = refusal;
  math::complete(header, args.settings, args.resident->control, args.resident->history);
}

/// Kind `other` is the second launch for such a norm, and sums against the first one's largest.
template <NormKind kKind, bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain ? kBlocksPerMultiprocessor : 1)
    measure_kernel(const StepArgs args) {
  constexpr bool kPowers = kKind == NormKind::other;
  __shared__ Counter limbs[kWarps][kLimbs];
  if (!kPowers && blockIdx.x == 0 && threadIdx.x < kWarp) write_header(args);
  if (args.epoch != args.resident->epoch) return;

  math::Totals* groups = math::totals_of(args.slots, args.settings, args.settings.rank);
  math::Totals* totals = nullptr;
  Gathered gathered{limbs[threadIdx.x / kWarp]};
  const int offset = static_cast<int>(threadIdx.x % kWarp / kSumThreads * kBlock);
  for (i64 c = i64{blockIdx.x} * kWarps + threadIdx.x / kWarp; c < args.chunk_count;
       c += i64{gridDim.x} * kWarps) {
    const Chunk chunk = args.chunks[c];
    const Operand gradient = args.gradients[chunk.segment];
    const Segment& segment = args.segments[chunk.segment];
    if (!gradient.present) continue;
    if (totals != groups + segment.group) {
      gathered.flush(totals);
      totals = groups + segment.group;
    }
    if (kPowers && !(segment.counted && math::has_relative_powers(totals->largest))) continue;
    const Term<kKind> term{kPowers ? bit_cast<double>(totals->largest) : 0,
                           args.settings.norm_type};

    const int count = smaller(chunk.count - offset, static_cast<int>(kBlock));
    u64 largest = 0;
    double sum = 0;
    with_type<kPlain>(gradient.dtype, [&]<class T>(T) {
      const Elements<T, kPlain> block(gradient, args.layouts, segment.begin + chunk.first + offset);
      sum = sum_block(block, count, largest, term);
    });
    if (segment.counted && kKind != NormKind::infinity) gathered.add(sum);
    if (!kPowers) {
      gathered.largest_seen = larger<Counter>(gathered.largest_seen, largest);
      if (segment.counted) gathered.largest = larger<Counter>(gathered.largest, largest);
    }
  }
  gathered.flush(totals);
}

template <NormKind kKind>
auto measure_kernel_for(const StepArgs& args) {
  return args.all_plain ? measure_kernel<kKind, true> : measure_kernel<kKind, false>;
}

}  // namespace

void launch_measure(const StepArgs& args, int multiprocessors, cudaStream_t stream) {
  // As many blocks as can run at once, and at least one, for the header.
  const i64 most = i64{multiprocessors} * kBlocksPerMultiprocessor;
  const i64 blocks = larger<i64>(smaller(divide_up(args.chunk_count, kWarps), most), 1);
  const NormKind kind = math::kind_of_norm(args.settings.norm_type);
  launch(kind == NormKind::two   ? measure_kernel_for<NormKind::two>(args)
         : kind == NormKind::one ? measure_kernel_for<NormKind::one>(args)
                                 : measure_kernel_for<NormKind::infinity>(args),
         blocks, stream, args);
  if (kind == NormKind::other) launch(measure_kernel<NormKind::other, false>, blocks, stream, args);
}

}  // namespace halfstep::cuda
