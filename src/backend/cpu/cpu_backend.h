// The entry points of the CPU back end. Each phase of its step has finished when its call returns.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/device_ops.h"

namespace halfstep::cpu {

std::unique_ptr<Backend> make_backend(const Kernels& kernels);
std::unique_ptr<DeviceOps> make_device_ops(const Kernels& kernels);

/// The largest base page that Linux has.
inline constexpr std::size_t kLargestPage = 65536;

/// Zeroed memory, in huge pages where the system grants them. Throws std::bad_alloc.
std::shared_ptr<void> allocate_host(std::size_t bytes, Paging paging, int threads);
/// The same in pages of its own, which a forked child does not get.
std::shared_ptr<void> allocate_unshared(std::size_t bytes, int threads);

/// The kernel sets that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

/// The set that HALFSTEP_ISA names, or else the fastest. Throws ArgumentError if it is unavailable.
const Kernels& chosen_kernels();
/// Whether the processor multiplies bfloat16 matrices faster than float32 ones.
bool has_bfloat16_products();

/// Whether the update should prefetch into the first-level cache. That gains up to 10 % on Zen 5
/// and Sapphire Rapids, while Zen 4 needs the second level to reach full memory bandwidth.
bool prefers_near_prefetch();

// The parts of the step that offload shares.

/// Counts a step for each segment that has a gradient. Call it before the updates.
void count_steps(const Work& work);
/// The host version of Backend::run_pass. `stats` has the step's segments, or is null.
/// `chunks` is scratch memory.
void run_pass(const Kernels& kernels, const Pass& pass, double ema_rate, math::TensorStats* stats,
              int workers, std::vector<Chunk>& chunks);

/// The host versions of Backend::copy_master and Backend::reset_master.
void read_master(const Segment& segment, std::span<const StridedLayout> layouts, void* out);
void reset_master(const Segment& segment, std::span<const StridedLayout> layouts);

}  // namespace halfstep::cpu
