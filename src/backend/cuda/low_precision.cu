// The update pass for low-precision state.
//
// A thread takes eight elements, so four threads make a group. Tails, strided tensors and float64
// gradients go apart, one element to a thread, so that there a warp makes a group.
#include <type_traits>

#include "backend/cuda/device.cuh"
#include "math/formulas.h"
#include "math/update.h"

namespace halfstep::cuda {
namespace {

/// Two 16-bit lanes in a register: the vector on which `math::Code` encodes two moments at once.
struct Pair {
  __host__ __device__ Pair operator&(u32 mask) const { return {bits & mask * 0x10001U}; }
  __host__ __device__ Pair operator|(Pair other) const { return {bits | other.bits}; }
  __host__ __device__ Pair operator>>(int count) const {
    return Pair{bits >> count} & 0xFFFFU >> count;
  }

  u32 bits;
};

}  // namespace
}  // namespace halfstep::cuda

template <>
struct halfstep::math::BasicLanes<halfstep::cuda::Pair> {
  static __device__ __forceinline__ cuda::Pair excess(cuda::Pair x, cuda::Pair least) {
    return {__vmaxu2(x.bits, least.bits) - least.bits};
  }
};

namespace halfstep::cuda {
namespace {

using math::kGroup;
static_assert(kGroup == kWarp);

// Selectors for __byte_perm.
constexpr u32 kUpperHalves = 0x7632;
constexpr u32 kEvenBytes = 0x6420;

/// The formula whose 8-bit moments have a kernel of their own.
using AdamW = math::Adam<false, false>;

/// How a segment is stored. A field that is a constant takes its branches out of the loop.
struct Storage {
  DType weight;
  bool has_extra;
  Moments format;
};

__device__ __forceinline__ int size_of_plain(DType dtype) {
  return dtype == DType::float32 ? 4 : 2;
}

__device__ __forceinline__ int size_of_extra(const Storage& storage) {
  return storage.weight == DType::float16 ? 4 : 2;
}

__device__ __forceinline__ int size_of_moment(const Storage& storage) {
  return storage.format == Moments::eight_bit ? 1 : storage.format == Moments::bf16 ? 2 : 4;
}

/// A thread's elements of any type, as they lie in memory. Loads fill these without looking at
/// them, so all loads are under way before the first is awaited.
struct Raw {
  template <class T>
  __device__ __forceinline__ T get(int k) const {
    constexpr int kInWord = 4 / sizeof(T);
    return bit_cast<T>(static_cast<Bits<T>>(words[k / kInWord] >> k % kInWord * 8 * sizeof(T)));
  }
  /// The element must have been zero.
  template <class T>
  __device__ __forceinline__ void set(int k, T element) {
    constexpr int kInWord = 4 / sizeof(T);
    words[k / kInWord] += u32{bit_cast<Bits<T>>(element)} << k % kInWord * 8 * sizeof(T);
  }

  template <class T>
  using Bits = std::conditional_t<sizeof(T) == 1, u8, std::conditional_t<sizeof(T) == 2, u16, u32>>;

  u32 words[kPack];
};

struct Halves {
  uint4 low, high;
};

/// Loads `kCount` aligned elements of `size` bytes, from element `i` on.
template <int kCount>
__device__ __forceinline__ Raw load_raw(void* array, i64 i, int size) {
  char* p = in_global<char>(array) + i * size;
  Halves bytes{};
  if constexpr (kCount == 1) {
    bytes.low.x = size == 1   ? *in_global<u8>(p)
                  : size == 2 ? *in_global<u16>(p)
                              : *in_global<u32>(p);
  } else if (size == 1) {
    const u64 codes = *in_global<u64>(p);
    bytes.low = {static_cast<u32>(codes), static_cast<u32>(codes >> 32), 0, 0};
  } else {
    bytes.low = load_16_bytes(in_global<uint4>(p));
    if (size == 4) bytes.high = load_16_bytes(in_global<uint4>(p) + 1);
  }
  return bit_cast<Raw>(bytes);
}

/// Loads a pack of the caller's weights or gradients.
template <bool kAligned>
__device__ __forceinline__ Raw load_tensor(void* array, i64 i, DType dtype) {
  if (kAligned) return load_raw<kPack>(array, i, size_of_plain(dtype));
  if (dtype == DType::float32) return bit_cast<Raw>(load_pack<false>(in_global<u32>(array) + i));
  return bit_cast<Raw>(Halves{load_pack<false>(in_global<u16>(array) + i).at[0], {}});
}

/// Stores `kCount` aligned elements of type `T`, from element `i` on.
template <int kCount, class T>
__device__ __forceinline__ void store_raw(void* array, i64 i, const Raw& raw) {
  T* p = in_global<T>(array) + i;
  if constexpr (kCount == 1) {
    *p = raw.get<T>(0);
  } else if constexpr (sizeof(T) == 1) {
    *in_global<u64>(p) = u64{raw.words[1]} << 32 | raw.words[0];
  } else {
    Pack<T> pack;
    __builtin_memcpy(&pack, raw.words, sizeof pack);
    store_wide(p, pack);
  }
}

/// The master kind of a bfloat16 weight that is rounded stochastically.
struct Stochastic : math::NoMaster {
  static constexpr float kLargest = math::kLargestBFloat;
};

/// All that the loops need to know of a chunk.
struct ChunkView : Starts {
  void* scales[math::kMostMoments];
  u32 counter;  ///< The noise counter of the first group.
  u32 packed;   ///< How many elements go in packs: enough for whole warps.
  DType gradient_type;
};

/// What one thread works out for its whole block. Read from there, it takes up no registers.
template <class Rule>
struct Shared {
  math::Coefficients<Rule, float> c;
  ChunkView view;
};

/// The update of one thread's `kCount` elements, from number `first` of the chunk on.
template <class Rule, int kCount>
struct ThreadUpdate {
  __device__ __forceinline__ void load_state() {
#pragma unroll
    for (int m = 0; m < Rule::kMoments; ++m) {
      moments[m] = load_raw<kCount>(x.moments[m], first, size_of_moment(storage));
    }
    if (storage.has_extra) extra = load_raw<kCount>(x.extra, first, size_of_extra(storage));
  }

  /// Call this last of the loads, since the compiler shifts a scale as soon as it is loaded.
  __device__ __forceinline__ void load_scales() {
    if (storage.format != Moments::eight_bit) return;
#pragma unroll
    for (int m = 0; m < Rule::kMoments; ++m) scales[m] = in_global<u16>(x.scales[m])[group()];
  }

  /// Stores the new state, and the new weights from element `weight_at` of `weights` on. The whole
  /// warp must call this.
  __device__ __forceinline__ void run(const math::Coefficients<Rule, float>& c, DType gradient_type,
                                      void* weights, i64 weight_at) const {
    float gradients[kCount];
    with_type<true>(gradient_type, [&]<class T>(T) { widen<T>(gradient, gradients); });
    float masters[kCount];
    with_type<true>(storage.weight, [&]<class Weight>(Weight) {
      decode_masters(masters, in_global<Weight>(weights) + weight_at);
    });
    float values[math::kMostMoments][kCount];
    math::ElementUpdate<float> updates[kCount];
    math::for_each_moment<Rule>([&]<class M>(M) { decode_moment<M>(values[M::kIndex]); });
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      float of_element[math::kMostMoments] = {};
#pragma unroll
      for (int m = 0; m < Rule::kMoments; ++m) of_element[m] = values[m][k];
      // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): low-precision state is never float64.
      updates[k] = math::advance<false>(c, gradients[k], masters[k], of_element);
#pragma unroll
      for (int m = 0; m < Rule::kMoments; ++m) values[m][k] = of_element[m];
    }
    // Divisions take many registers, so they wait until the gradients and codes are done with.
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      masters[k] = math::apply(c, masters[k], Rule::direction(c.terms, updates[k]));
    }

    const u32 of_group = math::noise_of(x.counter + group() * math::kCounterStep);
    const u32 noise = math::noise_in_group(of_group, noise_factor);
    if (!is_padding) {
      with_type<true>(storage.weight, [&]<class Weight>(Weight) {
        store_masters(masters, noise, in_global<Weight>(weights) + weight_at);
      });
    }
    math::for_each_moment<Rule>([&]<class M>(M) { store_moment<M>(values[M::kIndex], noise); });
  }

  [[nodiscard]] __device__ __forceinline__ u32 group() const { return first / u32{kGroup}; }

  /// `noise` is that of the thread's first element. Factors multiply as indexes add.
  static __device__ __forceinline__ u32 noise_at(u32 noise, int k) {
    return math::noise_in_group(noise, math::noise_factor(k));
  }

  template <class T>
  static __device__ __forceinline__ void widen(const Raw& raw, float* wide) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const T element = raw.get<T>(k);
      wide[k] = math::Lanes<float>::load(&element);
    }
  }

  template <class Weight>
  __device__ __forceinline__ void decode_masters(float* masters, const Weight* weights) const {
    using Master = math::Master<Weight>;
    using Extra = typename Master::Extra;
    if (!storage.has_extra) return widen<Weight>(weight, masters);
    if constexpr (kCount > 1 && std::is_same_v<Weight, math::Half>) {
      widen<float>(extra, masters);
      if (any_saturates<Master>(masters)) {
#pragma unroll 1
        for (int i = 0; i < kCount; ++i) {
          shift(masters,
                Master::template load<float>(weights + i, in_global<Extra>(x.extra) + first + i));
        }
        return;
      }
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const auto element = weight.get<Weight>(k);
      const auto rest = extra.get<Extra>(k);
      masters[k] = Master::template load<float>(&element, &rest);
    }
  }

  /// Where this has been false, the compiler drops `math::saturate`, a tenth of the instructions.
  template <class Master>
  static __device__ __forceinline__ bool any_saturates(const float* masters) {
    bool any = false;
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      any |= math::Lanes<float>::any_beyond(masters[k], Master::kLargest);
    return any;
  }

  /// Lets a loop go through `values`. An index that is not a constant would put them in memory.
  static __device__ __forceinline__ void shift(float* values, float last) {
#pragma unroll
    for (int k = 1; k < kCount; ++k) values[k - 1] = values[k];
    values[kCount - 1] = last;
  }

  template <class M>
  __device__ __forceinline__ void decode_moment(float* values) const {
    const Raw& raw = moments[M::kIndex];
    if (storage.format == Moments::fp32) return widen<float>(raw, values);
    if (storage.format == Moments::bf16) return widen<math::BFloat>(raw, values);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      values[k] = math::value_of_code<M::kSquare>(raw.get<u8>(k), scales[M::kIndex]);
    }
  }

  template <class M>
  __device__ __forceinline__ void store_moment(const float* values, u32 noise) const {
    if (storage.format == Moments::eight_bit) return store_codes<M>(values, noise);
    if (is_padding) return;
    Raw raw{};
    if (storage.format == Moments::fp32) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) raw.set(k, math::flushed<true, float>(values[k]));
      return store_raw<kCount, float>(x.moments[M::kIndex], first, raw);
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const u32 rounded = math::round_moment(values[k], noise_at(noise, k)) >> 16;
      raw.set(k, static_cast<u16>(math::flushed_bfloat(rounded)));
    }
    store_raw<kCount, u16>(x.moments[M::kIndex], first, raw);
  }

  template <class M>
  __device__ __forceinline__ void store_codes(const float* values, u32 noise) const {
    using Code = math::Code<M::kSquare>;
    const auto rounded = [&](int k) {
      return math::round_code(values[k % kCount], noise_at(noise, k % kCount));
    };
    // A thread with one element has it in every lane.
    Pair pairs[kPack / 2];
    u32 largest = 0;
#pragma unroll
    for (int k = 0; k < kPack; k += 2) {
      pairs[k / 2] = {__byte_perm(rounded(k), rounded(k + 1), kUpperHalves)};
      largest = __vmaxu2(largest, Code::magnitude(pairs[k / 2]).bits);
    }
    largest = larger(largest >> 16, largest & 0xFFFFU);
#pragma unroll
    for (int distance = 1; distance < kGroup / kCount; distance *= 2) {
      largest = larger(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    }
    if (is_padding) return;
    const u32 floor = Code::floor_for(largest);
    const Pair zero{math::zero_for(floor) * 0x10001U};
    Raw codes{};
#pragma unroll
    for (int k = 0; k < kCount; k += 4) {
      codes.words[k / 4] = __byte_perm(Code::encode(pairs[k / 2], zero).bits,
                                       Code::encode(pairs[k / 2 + 1], zero).bits, kEvenBytes);
    }
    store_raw<kCount, u8>(x.moments[M::kIndex], first, codes);
    // After the shuffle, the group's other threads are done with the old scale.
    if (first % kGroup == 0) in_global<u16>(x.scales[M::kIndex])[group()] = static_cast<u16>(floor);
  }

  template <class Weight>
  __device__ __forceinline__ void store_masters(float* masters, u32 noise, Weight* weights) const {
    if constexpr (std::is_same_v<Weight, math::BFloat>) {
      if (!storage.has_extra) return store_masters<Stochastic>(masters, noise, weights);
    }
    store_masters<math::Master<Weight>>(masters, noise, weights);
  }

  template <class Master, class Weight>
  __device__ __forceinline__ void store_masters(float* masters, u32 noise, Weight* weights) const {
    using Extra = typename Master::Extra;
    const auto store = [](Weight* to, Extra* rest, float master, u32 own_noise) {
      if constexpr (std::is_same_v<Master, Stochastic>) {
        to->bits = static_cast<u16>(math::round_weight(master, math::kWritesDirection<Rule>
                                                                   ? math::kNoWeightNoise
                                                                   : own_noise) >>
                                    16);
      } else {
        Master::store(to, rest, master);
      }
    };
    Extra* rests = Master::kHasExtra ? in_global<Extra>(x.extra) + first : nullptr;
    bool unusual = kCount == 1 || !is_wide_aligned(weights);
    if constexpr (sizeof(Weight) == 2) unusual |= any_saturates<Master>(masters);
    if (!unusual) {
      Pack<Weight> weight_pack;
      Pack<Extra> rest_pack;
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        store(weight_pack.at + k, rest_pack.at + k, masters[k], noise_at(noise, k));
      }
      store_wide(weights, weight_pack);
      if constexpr (Master::kHasExtra) store_wide(rests, rest_pack);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      store(weights + i, Master::kHasExtra ? rests + i : nullptr, masters[0], noise);
      noise = noise_at(noise, 1);
      shift(masters, 0);
    }
  }

  const ChunkView& x;
  Storage storage;
  u32 first;
  u32 noise_factor;  // That of the first element's place in its group.
  bool is_padding = false;
  Raw gradient{}, weight{}, extra{}, moments[math::kMostMoments]{};
  u16 scales[math::kMostMoments]{};
};

template <class Rule>
__device__ __forceinline__ void update_packs(const Shared<Rule>& shared, const Storage& storage) {
  const ChunkView& x = shared.view;
  const u32 factor = math::noise_factor(static_cast<int>(threadIdx.x * kPack % kGroup));
#pragma unroll 1
  for (u32 i = threadIdx.x * kPack; i < x.packed; i += kThreads * kPack) {
    reread_tables();
    ThreadUpdate<Rule, kPack> update{x, storage, i, factor};
    const DType gradient_type = x.gradient_type;
    const bool aligned = is_wide_aligned(x.gradient) && is_wide_aligned(x.weight);
    load_together(aligned, [&]<class Aligned>(Aligned) {
      update.gradient = load_tensor<Aligned::value>(x.gradient, i, gradient_type);
      update.load_state();
      update.weight = load_tensor<Aligned::value>(x.weight, i, storage.weight);
    });
    update.load_scales();
    update.run(shared.c, gradient_type, x.weight, i);
  }
}

/// Updates the chunk's elements that do not go in packs.
template <class Rule>
__device__ __forceinline__ void update_singly(const StepArgs& args, const Chunk& chunk,
                                              const Shared<Rule>& shared, const Storage& storage) {
  const auto count = static_cast<u32>(chunk.count);
  const u32 lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (u32 i = shared.view.packed + threadIdx.x; i - lane < count; i += kThreads) {
    reread_tables();
    const Segment& segment = args.segments[chunk.segment];
    const i64 index = segment.begin + chunk.first + i;
    ThreadUpdate<Rule, 1> update{shared.view, storage, i,
                                 math::noise_factor(static_cast<int>(lane)), i >= count};
    i64 weight_at = 0;
    if (!update.is_padding) {
      const Operand& gradient = args.gradients[chunk.segment];
      const i64 gradient_at = offset_in(gradient, args.layouts, index);
      weight_at = offset_in(segment.weight, args.layouts, index);
      update.weight = load_raw<1>(segment.weight.data, weight_at, size_of_plain(storage.weight));
      math::with_element(gradient.dtype, [&]<class T>(T) {
        update.gradient.set(0, math::Lanes<float>::load(in_global<T>(gradient.data) + gradient_at));
      });
      update.load_state();
    }
    // As on the CPU, the padding of a last group is zeros, with that group's scale.
    update.load_scales();
    update.run(shared.c, DType::float32, segment.weight.data, weight_at);
  }
}

__device__ __forceinline__ ChunkView view_of(const Segment& segment, const Operand& gradient,
                                             const Storage& storage, const Chunk& chunk, i64 step) {
  const i64 first = chunk.first;
  const bool plain = is_plain(segment.weight) && is_plain(gradient);
  ChunkView x{starts_of(segment, gradient, first, size_of_moment(storage)),
              {},
              math::counter_of(segment.key, step, (segment.begin + first) / kGroup),
              static_cast<u32>(plain ? chunk.count - chunk.count % (kWarp * kPack) : 0),
              gradient.dtype};
#pragma unroll
  for (int m = 0; m < math::kMostMoments; ++m) {
    x.scales[m] = advanced(segment.scales[m], first / kGroup * 2);
  }
  return x;
}

/// Which of its formula's low-precision segments a kernel takes.
enum class Formats : u8 { eight_bit, wider, all };

/// Four blocks to a multiprocessor leave each thread 64 registers, and three leave 80.
template <class Rule, Formats kFormats>
constexpr int kBlocksPerMultiprocessor = kFormats == Formats::eight_bit             ? 4
                                         : Rule::kMoments > 2 || Rule::kReadsWeight ? 2
                                                                                    : 3;

template <class Rule, Formats kFormats>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<Rule, kFormats>)
    low_precision_kernel(const StepArgs args, const int formula) {
  const math::Verdict verdict = args.decision->verdict;
  const Chunk chunk = args.chunks[blockIdx.x];
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  if (!gradient.present || segment.formula != formula || !segment.low_precision) return;
  if (kFormats == (segment.format == Moments::eight_bit ? Formats::wider : Formats::eight_bit)) {
    return;
  }
  if (verdict == math::Verdict::non_finite) return count_faults<false>(args, chunk);
  if (verdict != math::Verdict::update || !args.state_on_device) return;

  const Moments wider = segment.format == Moments::bf16 ? Moments::bf16 : Moments::fp32;
  const Storage storage{segment.weight.dtype, segment.extra != nullptr,
                        kFormats == Formats::eight_bit ? Moments::eight_bit
                        : kFormats == Formats::wider   ? wider
                                                       : segment.format};
  __shared__ Shared<Rule> shared;
  if (threadIdx.x == 0) {
    const auto step = static_cast<i64>(*segment.step);
    shared.c = math::coefficients<Rule, float>(args.resolved[segment.group],
                                               args.groups[segment.group].multiplier, step);
    shared.view = view_of(segment, gradient, storage, chunk, step);
  }
  __syncthreads();

  update_singly(args, chunk, shared, storage);
  // The packed loop comes last, so that nothing else is kept in registers meanwhile.
  const auto update_as = [&](DType weight, bool has_extra) {
    update_packs(shared, {weight, has_extra, storage.format});
  };
  if constexpr (kFormats != Formats::eight_bit) {
    update_as(storage.weight, storage.has_extra);
  } else if (storage.weight == DType::float32) {
    update_as(DType::float32, false);
  } else if (storage.weight == DType::float16) {
    update_as(DType::float16, true);
  } else if (storage.has_extra) {
    update_as(DType::bfloat16, true);
  } else {
    update_as(DType::bfloat16, false);
  }
}

/// `formulas` has a bit for each formula that has segments in these formats.
template <class Rule, Formats kFormats>
void launch_if_used(const StepArgs& args, u32 formulas, int formula, cudaStream_t stream) {
  if (((args.low_precision_formulas & formulas) >> formula & 1U) == 0) return;
  launch(low_precision_kernel<Rule, kFormats>, args.chunk_count, stream, args, formula);
}

template <class Rule>
void launch_low_precision(const StepArgs& args, int formula, cudaStream_t stream) {
  if constexpr (std::is_same_v<Rule, AdamW>) {
    launch_if_used<Rule, Formats::eight_bit>(args, args.eight_bit_formulas, formula, stream);
    launch_if_used<Rule, Formats::wider>(args, args.wider_formulas, formula, stream);
  } else if constexpr (math::kCanBeLowPrecision<Rule>) {
    launch_if_used<Rule, Formats::all>(args, ~0U, formula, stream);
  }
}

}  // namespace

void launch_low_precision_update(const StepArgs& args, cudaStream_t stream) {
  math::Formulas::for_each(
      [&]<class Rule>(Rule, int formula) { launch_low_precision<Rule>(args, formula, stream); });
}

}  // namespace halfstep::cuda
