#include "offload/host_gradients.h"

#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/staging.h"
#include "backend/cpu/threads.h"

namespace halfstep::offload {
namespace {

/// After a fork, the parent would copy each shared page as it writes to it.
std::shared_ptr<void> allocate_gradient(std::size_t bytes, int threads) {
  constexpr std::size_t kLeastForOwnPages = std::size_t{2} << 20;
  return bytes < kLeastForOwnPages ? cpu::allocate_host(bytes, Paging::on_write, threads)
                                   : cpu::allocate_unshared(bytes, threads);
}

}  // namespace

HostGradients::HostGradients(Device device, i64 window_bytes, double norm_type)
    : kernels_(cpu::chosen_kernels()),
      window_bytes_(window_bytes),
      kind_(math::kind_of_norm(norm_type)),
      pool_(device, 2, window_bytes) {}

void HostGradients::make_room(Slot& slot, const Elements& gradient, const Elements& sum,
                              int threads) {
  const Range range = gradient.range;
  const bool adds = sum.tensor.present;
  slot.is_wide = slot.is_wide || adds;
  const DType dtype = slot.is_wide ? real_dtype(gradient.tensor.dtype) : gradient.tensor.dtype;
  Operand fitting = shard_operand(slot.memory.get(), dtype, range);
  fitting.on_host = true;
  const bool fits = slot.memory && slot.count == range.size() && slot.operand == fitting;
  if (fits && (adds ? sum.tensor == slot.operand : slot.memory.use_count() == 1)) return;

  if (slot.memory || adds) wait();  // A job may still write to the old memory.
  if (!adds) slot.memory.reset();
  const auto memory = allocate_gradient(range.size() * size_of(dtype), threads);
  Operand operand = shard_operand(memory.get(), dtype, range);
  operand.on_host = true;
  if (adds) {
    ChunkList list{.layouts = {sum.layouts.begin(), sum.layouts.end()}, .threads = threads};
    add_copy(list, {operand, range.begin}, {sum.tensor, range.begin}, range.size());
    cpu::make_device_ops(kernels_)->copy(list, math::Copy::scaled, 1);
  }
  slot.memory = memory;
  slot.operand = operand;
  slot.count = range.size();
}

HostGradients::Stored HostGradients::send(std::size_t parameter, const Elements& gradient,
                                          std::shared_ptr<void> owner, const Marker& ready,
                                          const Elements& sum, int threads) {
  const std::size_t bytes = gradient.range.size() * size_of(gradient.tensor.dtype);
  if (pool_.is_small_for(bytes)) {
    wait();
    pool_.grow_for(bytes);
  }
  slots_.resize(larger(slots_.size(), parameter + 1));
  Slot& slot = slots_[parameter];
  make_room(slot, gradient, sum, threads);

  Job job{gradient.tensor, {},           gradient.range,     ready,
          slot.operand,    &slot.totals, sum.tensor.present, threads};
  if (job.gradient.strided != kContiguous) {
    job.layouts = {gradient.layouts[std::exchange(job.gradient.strided, 0)]};
  }
  leaving_.push_back(
      {worker_.post([this, job = std::move(job)] { receive(job); }), std::move(owner), bytes});
  leaving_bytes_ += bytes;
  const auto has_left = [](const Leaving& one) {
    return one.done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  while (!leaving_.empty() && (leaving_bytes_ > window_bytes_ || has_left(leaving_.front())))
    end_oldest();
  return {slot.memory, slot.operand};
}

void HostGradients::end_oldest() {
  Leaving oldest = std::move(leaving_.front());
  leaving_.pop_front();
  leaving_bytes_ -= oldest.bytes;
  try {
    oldest.done.get();
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
  }
}

void HostGradients::wait() {
  while (!leaving_.empty()) end_oldest();
  if (failure_) std::rethrow_exception(failure_);
}

const math::Totals* HostGradients::totals(std::size_t parameter, const Operand& gradient) const {
  const bool is_ours = parameter < slots_.size() && slots_[parameter].memory &&
                       slots_[parameter].operand == gradient;
  return is_ours ? &slots_[parameter].totals : nullptr;
}

void HostGradients::release() {
  wait();
  pool_.release();
  for (Slot& slot : slots_) {
    if (slot.memory.use_count() == 1) slot.memory.reset();
  }
}

void HostGradients::receive(const Job& job) {
  *job.totals = {};
  if (job.range.size() == 0) return;
  const auto fit = static_cast<i64>(pool_.buffer_bytes() / size_of(job.gradient.dtype));
  const i64 length = fit >= job.range.size() ? fit : fit / kChunk * kChunk;
  const i64 turns = divide_up(job.range.size(), length);
  const auto range_of = [&](i64 turn) {
    const i64 begin = job.range.begin + turn * length;
    return Range{begin, smaller(begin + length, job.range.end)};
  };
  const auto download = [&](i64 turn) {
    pool_[turn].wait_on(job.ready);
    pool_[turn].download({job.gradient, range_of(turn), 0}, job.layouts);
  };
  pool_.use([&] {
    download(0);
    for (i64 turn = 0; turn < turns; ++turn) {
      if (turn + 1 < turns) download(turn + 1);
      pool_[turn].wait_on_host();
      store(job, pool_[turn].data(), range_of(turn));
    }
  });
}

void HostGradients::store(const Job& job, void* arrived, Range range) {
  const DType from = job.gradient.dtype;
  const DType to = job.stored.dtype;
  const int workers = cpu::worker_count(job.threads, range.size());
  struct alignas(64) ThreadTotals : math::Totals {};
  std::vector<ThreadTotals> partial(workers);
  cpu::parallel_for(divide_up(range.size(), math::kBlock), workers, [&](i64 block, int thread) {
    const i64 first = block * math::kBlock;
    const cpu::ElementSpan run{cpu::advanced(arrived, first, size_of(from)),
                               smaller(math::kBlock, range.size() - first), from};
    void* stored = cpu::advanced(job.stored.data, range.begin + first, size_of(to));
    if (from == to && !job.adds) {
      std::memcpy(stored, run.data, run.count * size_of(to));
    } else {
      kernels_.wide_mean({run, 0, 1}, 1, stored, job.adds);
    }
    math::Totals& own = partial[thread];
    own.largest = larger(own.largest, kernels_.measure({stored, run.count, to}, kind_, own.sum));
  });
  for (const math::Totals& part : partial) {
    math::add(job.totals->sum, part.sum);
    job.totals->largest = larger(job.totals->largest, part.largest);
  }
}

}  // namespace halfstep::offload
