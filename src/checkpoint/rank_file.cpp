#include "checkpoint/rank_file.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "core/cursor.h"
#include "core/text.h"

namespace halfstep::checkpoint {
namespace {

std::vector<i64> stored_shape(const Part& part) {
  if (part.flat) return {part.flat->size()};
  std::vector<i64> shape;
  for (const Ranges& ranges : part.indices) {
    i64& size = shape.emplace_back();
    for (const Range& range : ranges) size += range.size();
  }
  return shape;
}

}  // namespace

RankFile::RankFile(const std::vector<Assignment>& assignments,
                   const std::vector<LocalPart>& local_parts, const Contents& contents) {
  header_.metadata["format"] = "pt";
  for (const auto& [index, name, part, slots] : assignments) {
    const LocalPart& local_part = local_parts.at(index);
    const auto state = state_of(local_part, contents);
    for (std::size_t s = 0; s < slots.size(); ++s) {
      const Slot& slot = slots[s];
      Source source{key_of(name, slot.name, static_cast<i64>(index)), part, {}, {}};
      if (s == 0) source.window = local_part.value;
      if (state && s == 0) source.extra = state->extra;
      if (state && s > 0 && s <= state->moments.size()) source.window = state->moments[s - 1];
      header_.arrays[source.key] = {slot.type, stored_shape(part)};
      sources_.push_back(std::move(source));
      if (!slot.coded()) continue;
      const i64 groups = divide_up((state ? state->phase : 0) + part.elements(), math::kGroup);
      Source scales{
          key_of(name, slot.scales_name(), static_cast<i64>(index)), whole_part({groups}), {}, {}};
      if (state && s <= state->scales.size()) scales.window = state->scales[s - 1];
      header_.arrays[scales.key] = {element_type(DType::bfloat16), {groups}};
      sources_.push_back(std::move(scales));
    }
  }
  data_bytes_ = header_.lay_out();
  for (std::size_t s = 0; s < sources_.size(); ++s) {
    header_.metadata[sources_[s].key] = to_hex(0);
    const Array& array = header_.arrays[sources_[s].key];
    for (i64 first = 0; first < array.elements(); first += kBatch) {
      batches_.push_back({s, &array, first, std::min(kBatch, array.elements() - first),
                          array.offset + first * array.type.size()});
    }
  }
  std::ranges::sort(batches_, {}, &Batch::offset);
}

const void* RankFile::produce(const Batch& batch, HostStager& stager, void* room) const {
  if (snapshot_) return at_offset<char>(snapshot_.get(), batch.offset);
  const auto& [key, part, window, extra] = sources_[batch.source];
  if (!window) return std::memset(room, 0, batch.count * batch.array->type.size());
  const void* values = stager.read(*window, batch.first, batch.count, 0);
  if (size_of(window->view.dtype) == batch.array->type.size()) return values;
  const void* rest = extra ? stager.read(*extra, batch.first, batch.count, 1) : nullptr;
  const bool whole_master = extra && extra->view.dtype == DType::float32;
  cpu::chosen_kernels().join({values, batch.count, window->view.dtype}, rest, whole_master,
                             static_cast<float*>(room));
  return room;
}

void RankFile::snapshot(StagerPool& stagers) {
  auto copy = cpu::allocate_host(data_bytes_, Paging::on_write, 0);
  stagers.run(batches_.size(), [&](std::size_t job, HostStager& stager) {
    const Batch& batch = batches_[job];
    void* place = at_offset<char>(copy.get(), batch.offset);
    const void* made = produce(batch, stager, place);
    if (made != place) std::memcpy(place, made, batch.count * batch.array->type.size());
  });
  snapshot_ = std::move(copy);
}

void RankFile::write(const Path& path, const Path& draft, StagerPool& stagers) {
  // The fingerprints have a fixed width, so the header can come last.
  const u64 start = header_.print().size();
  NewFile file(path, draft, start + data_bytes_);
  std::vector<u64> fingerprints(sources_.size());
  stagers.run(batches_.size(), [&](std::size_t job, HostStager& stager) {
    const Batch& batch = batches_[job];
    const ElementType& type = batch.array->type;
    const std::size_t bytes = batch.count * type.size();
    const auto* data = static_cast<const char*>(produce(batch, stager, stager.room(bytes, 2)));
    u64 sum = 0;
    for_each_run(
        flat_range_of(sources_[batch.source].part, {batch.first, batch.first + batch.count}),
        [&](i64 local, i64 global, i64 count) {
          sum += fingerprint_of(data + local * type.size(), type, count, global);
        });
    __atomic_fetch_add(&fingerprints[batch.source], sum, __ATOMIC_RELAXED);
    file.write(start + batch.offset, data, bytes);
  });
  snapshot_.reset();
  for (std::size_t s = 0; s < sources_.size(); ++s) {
    header_.metadata[sources_[s].key] = to_hex(fingerprints[s]);
  }
  const std::string header = header_.print();
  file.write(0, header.data(), header.size());
  file.publish();
}

}  // namespace halfstep::checkpoint
