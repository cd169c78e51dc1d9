#include "checkpoint/porter.h"

#include <atomic>
#include <exception>

#include "backend/cpu/staging.h"
#include "backend/cpu/threads.h"

namespace halfstep::checkpoint {

Porter::Route Porter::route(const Window& window, i64 first, i64 count) {
  const TensorView& view = window.view;
  Route found{{.pieces = {}, .walks = {}, .threads = 1}, nullptr};
  Operand operand = operand_of(view, row_major(view.shape.size()), "A tensor", found.list.walks);
  if (operand.walk == kNoWalk) {
    found.adjacent = cpu::advanced(view.data, window.first + first, size_of(view.dtype));
  } else {
    if (operand.dtype == DType::int16) operand.dtype = DType::bfloat16;  // Only the bits matter.
    add_pieces(found.list.pieces, {operand, window.first + first, count, 0});
  }
  return found;
}

Porter::Outfit& Porter::on(Device device, bool packs) {
  Outfit& outfit = outfits_[{device.type, device.index}];
  if (!outfit.tools) {
    outfit.tools = make_tools(device, {});
    outfit.tools->set_stream(stream_);
  }
  if (packs && !outfit.packed) outfit.packed = outfit.tools->allocate(kBatch * sizeof(double));
  return outfit;
}

void* Porter::room(std::size_t bytes, int lane) {
  std::vector<double>& memory = lanes_.at(lane);
  memory.resize(larger(memory.size(), bytes / sizeof(double) + 1));
  return memory.data();
}

const void* Porter::read(const Window& window, i64 first, i64 count, int lane) {
  const auto [list, adjacent] = route(window, first, count);
  const Device device = window.view.device;
  if (adjacent != nullptr && device.type == DeviceType::cpu) return adjacent;
  const auto& [tools, packed] = on(device, adjacent == nullptr);
  if (adjacent == nullptr) tools->pack(list, packed.get(), nullptr);
  const std::size_t bytes = count * size_of(window.view.dtype);
  void* host = room(bytes, lane);
  tools->download(host, adjacent == nullptr ? packed.get() : adjacent, bytes);
  return host;
}

void* Porter::begin_write(const Window& window, i64 first, i64 count, int lane) {
  void* adjacent = route(window, first, count).adjacent;
  if (adjacent != nullptr && window.view.device.type == DeviceType::cpu) return adjacent;
  return room(count * size_of(window.view.dtype), lane);
}

void Porter::end_write(const Window& window, i64 first, i64 count, int lane) {
  const auto [list, adjacent] = route(window, first, count);
  const Device device = window.view.device;
  if (adjacent != nullptr && device.type == DeviceType::cpu) return;
  const auto& [tools, packed] = on(device, adjacent == nullptr);
  tools->upload(adjacent == nullptr ? packed.get() : adjacent, lanes_.at(lane).data(),
                count * size_of(window.view.dtype));
  if (adjacent != nullptr) return;
  tools->unpack(list, packed.get());
  tools->finish();
}

Crew::Crew(int threads, void* stream) {
  const int team = cpu::team_size(threads > 0 ? threads : cpu::step_threads(0), kBatch);
  porters_.reserve(team);
  for (int thread = 0; thread < team; ++thread) porters_.emplace_back(stream);
}

void Crew::run(std::size_t jobs, const std::function<void(std::size_t, Porter&)>& work) {
  std::exception_ptr first;
  std::atomic_flag failed;
  const int team = jobs > 1 ? static_cast<int>(porters_.size()) : 1;
  cpu::parallel_for(static_cast<i64>(jobs), team, [&](i64 job, int thread) {
    try {
      if (!failed.test()) work(job, porters_[thread]);
    } catch (...) {
      if (!failed.test_and_set()) first = std::current_exception();
    }
  });
  if (first) std::rethrow_exception(first);
}

}  // namespace halfstep::checkpoint
