#include "checkpoint/host_stager.h"

#include <atomic>
#include <exception>

#include "backend/cpu/staging.h"
#include "backend/cpu/threads.h"

namespace halfstep::checkpoint {

HostStager::Route HostStager::route(const ElementView& window, i64 first, i64 count) {
  const TensorView& view = window.view;
  Route found{{.threads = 1}, nullptr};
  Operand operand = operand_of(view, row_major(view.shape.size()), "A tensor", found.list.layouts);
  if (operand.strided == kContiguous) {
    found.adjacent = cpu::advanced(view.data, window.first + first, size_of(view.dtype));
  } else {
    if (operand.dtype == DType::int16) operand.dtype = DType::bfloat16;  // Only the bits matter.
    add_chunks(found.list.chunks, {operand, window.first + first, count, 0});
  }
  return found;
}

HostStager::DeviceStaging& HostStager::on(Device device, bool packs) {
  DeviceStaging& staging = stagings_[{device.type, device.index}];
  if (!staging.ops) {
    staging.ops = make_device_ops(device, {});
    staging.ops->set_stream(stream_);
  }
  if (packs && !staging.packed) staging.packed = staging.ops->allocate(kBatch * sizeof(double));
  return staging;
}

void* HostStager::room(std::size_t bytes, int lane) {
  std::vector<double>& memory = lanes_.at(lane);
  memory.resize(larger(memory.size(), bytes / sizeof(double) + 1));
  return memory.data();
}

const void* HostStager::read(const ElementView& window, i64 first, i64 count, int lane) {
  const auto [list, adjacent] = route(window, first, count);
  const Device device = window.view.device;
  if (adjacent != nullptr && device.type == DeviceType::cpu) return adjacent;
  const auto& [ops, packed] = on(device, adjacent == nullptr);
  if (adjacent == nullptr) ops->pack(list, packed.get(), nullptr);
  const std::size_t bytes = count * size_of(window.view.dtype);
  void* host = room(bytes, lane);
  ops->download(host, adjacent == nullptr ? packed.get() : adjacent, bytes);
  return host;
}

void* HostStager::begin_write(const ElementView& window, i64 first, i64 count, int lane) {
  void* adjacent = route(window, first, count).adjacent;
  if (adjacent != nullptr && window.view.device.type == DeviceType::cpu) return adjacent;
  return room(count * size_of(window.view.dtype), lane);
}

void HostStager::end_write(const ElementView& window, i64 first, i64 count, int lane) {
  const auto [list, adjacent] = route(window, first, count);
  const Device device = window.view.device;
  if (adjacent != nullptr && device.type == DeviceType::cpu) return;
  const auto& [ops, packed] = on(device, adjacent == nullptr);
  ops->upload(adjacent == nullptr ? packed.get() : adjacent, lanes_.at(lane).data(),
              count * size_of(window.view.dtype));
  if (adjacent != nullptr) return;
  ops->unpack(list, packed.get());
  ops->finish();
}

StagerPool::StagerPool(int threads, void* stream) {
  const int workers = cpu::worker_count(threads > 0 ? threads : cpu::step_threads(0), kBatch);
  stagers_.reserve(workers);
  for (int thread = 0; thread < workers; ++thread) stagers_.emplace_back(stream);
}

void StagerPool::run(std::size_t jobs, const std::function<void(std::size_t, HostStager&)>& work) {
  std::exception_ptr first;
  std::atomic_flag failed;
  const int workers = jobs > 1 ? static_cast<int>(stagers_.size()) : 1;
  cpu::parallel_for(static_cast<i64>(jobs), workers, [&](i64 job, int thread) {
    try {
      if (!failed.test()) work(job, stagers_[thread]);
    } catch (...) {
      if (!failed.test_and_set()) first = std::current_exception();
    }
  });
  if (first) std::rethrow_exception(first);
}

}  // namespace halfstep::checkpoint
