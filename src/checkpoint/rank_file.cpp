#include "checkpoint/rank_file.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "checkpoint/pieces.h"
#include "comm/wire.h"
#include "core/cursor.h"
#include "core/text.h"
#include "step/state_view.h"

namespace halfstep::checkpoint {
namespace {

// Well within what safetensors allows a header, and what S3 allows an upload in parts of 50 MB.
constexpr u64 kHeaderBytesOfFile = 32'000'000;
constexpr u64 kDataBytesOfFile = u64{64} << 30;
constexpr u64 kHeaderBytesOfArray = 128;  // Apart from its key.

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

RankFile::RankFile(const SaveId& id, int rank, int number, std::span<const Assignment>& assignments,
                   const std::vector<LocalPart>& local_parts, const Contents& contents) {
  Header header{.arrays = {}, .metadata = {{"format", "pt"}, {kSaveKey, id.text()}}};
  for (u64 text = 0, data = 0;
       !assignments.empty() && text < kHeaderBytesOfFile && data < kDataBytesOfFile;
       assignments = assignments.subspan(1)) {
    const auto& [record, piece] = assignments.front();
    const std::size_t before = sources_.size();
    add(assignments.front(), local_parts.at(piece.id), contents);
    const auto& [key, note] = *header.metadata.insert(describe(record, piece)).first;
    text +=
        key.size() + note.size() + (sources_.size() - before) * (key.size() + kHeaderBytesOfArray);
    for (const Slot& slot : record.slots) data += piece.part.elements() * slot.type.size();
  }
  for (const auto& [key, source] : sources_) header.arrays[key] = source.array;
  data_bytes_ = header.lay_out();
  for (auto& [key, source] : sources_) {
    const Array& array = header.arrays[key];
    for (i64 first = 0; first < array.elements(); first += kBatch) {
      batches_.push_back({&source, first, std::min(kBatch, array.elements() - first),
                          array.offset + first * array.type.size()});
    }
  }
  std::ranges::sort(batches_, {}, &Batch::offset);
  // The fingerprints come last, so that a file can be sent in one pass.
  const Array fingerprints{
      element_type(DType::uint8), {std::ssize(sources_), sizeof(u64)}, data_bytes_};
  header.arrays[kFingerprints] = fingerprints;
  header_ = header.print();
  entry_ = {id.file(rank, number), header_.size() + data_bytes_ + fingerprints.bytes(),
            hash_of(header_), rank};
}

void RankFile::add(const Assignment& assignment, const LocalPart& local_part,
                   const Contents& contents) {
  const Record& record = assignment.record;
  const Piece& piece = assignment.piece;
  const auto state = state_of(local_part, contents);
  const math::RuleInfo* rule = math::find_rule(record.rule);
  const auto shape = stored_shape(piece.part);
  const auto add_source = [&](const std::string& slot, const ElementType& type) -> Source& {
    Source& source = sources_[key_of(record.name, slot, piece.id)];
    source.array.type = type;
    source.array.shape = shape;
    source.part = piece.part;
    return source;
  };
  Source& value =
      add_source(record.slots[0].name, record.first_rank ? piece.type : record.slots[0].type);
  value.window = local_part.value;
  if (state) value.extra = state->extra;
  for (const Slot& slot : std::span(record.slots).subspan(1)) {
    if (slot.name == math::kAverage) {
      Source& average = add_source(slot.name, slot.type);
      const bool has_started = state && state->average;
      average.window = has_started ? state->average : value.window;
      if (!has_started) average.extra = value.extra;
      continue;
    }
    std::size_t k = 0;
    while (slot.name != rule->state[k].name) ++k;
    Source& moment = add_source(slot.name, slot.type);
    if (state && k < state->moments.size()) moment.window = state->moments[k];
    if (!slot.coded()) continue;
    Source& scales = add_source(slot.scales_name(), element_type(DType::bfloat16));
    scales.array.shape = {divide_up(piece.phase + piece.part.elements(), math::kGroup)};
    scales.part = whole_part(scales.array.shape);
    if (state && k < state->scales.size()) scales.window = state->scales[k];
  }
}

const void* RankFile::produce(const Batch& batch, HostStager& stager, void* room) const {
  if (snapshot_) return at_offset<char>(snapshot_.get(), batch.offset);
  const auto& [array, part, window, extra, fingerprint] = *batch.source;
  if (!window) return std::memset(room, 0, batch.count * array.type.size());
  const void* values = stager.read(*window, batch.first, batch.count, 0);
  if (size_of(window->view.dtype) == array.type.size()) return values;
  const void* rest = extra ? stager.read(*extra, batch.first, batch.count, 1) : nullptr;
  const bool whole_master = extra && extra->view.dtype == DType::float32;
  cpu::chosen_kernels().join({values, batch.count, window->view.dtype}, rest, whole_master,
                             static_cast<float*>(room));
  return room;
}

void RankFile::snapshot(const Contents& contents, StagerPool& stagers) {
  auto copy = contents.optimizer != nullptr
                  ? StateView(*contents.optimizer).allocate_copy(data_bytes_)
                  : cpu::allocate_host(data_bytes_, Paging::on_write, 0);
  stagers.run(batches_.size(), [&](std::size_t job, HostStager& stager) {
    const Batch& batch = batches_[job];
    void* place = at_offset<char>(copy.get(), batch.offset);
    const void* made = produce(batch, stager, place);
    if (made != place) std::memcpy(place, made, batch.count * batch.source->array.type.size());
  });
  snapshot_ = std::move(copy);
}

void RankFile::write(const Volume& volume, StagerPool& stagers) {
  const auto file = volume.create(entry_.name, SaveId::draft_of(entry_.name), entry_.bytes);
  file->write(0, header_.data(), header_.size());
  const auto write_batch = [&](std::size_t job, HostStager& stager) {
    const Batch& batch = batches_[job];
    const ElementType& type = batch.source->array.type;
    const std::size_t bytes = batch.count * type.size();
    const auto* data = static_cast<const char*>(produce(batch, stager, stager.room(bytes, 2)));
    u64 sum = 0;
    for_each_run(flat_range_of(batch.source->part, {batch.first, batch.first + batch.count}),
                 [&](i64 local, i64 global, i64 count) {
                   sum += fingerprint_of(data + local * type.size(), type, count, global);
                 });
    __atomic_fetch_add(&batch.source->fingerprint, sum, __ATOMIC_RELAXED);
    file->write(header_.size() + batch.offset, data, bytes);
  };
  if (volume.is_mounted()) {
    stagers.run(batches_.size(), write_batch);
  } else {
    for (std::size_t job = 0; job < batches_.size(); ++job) write_batch(job, stagers.stager());
  }
  snapshot_.reset();
  std::vector<u64> fingerprints;
  fingerprints.reserve(sources_.size());
  for (const auto& [key, source] : sources_) fingerprints.push_back(source.fingerprint);
  file->write(header_.size() + data_bytes_, fingerprints.data(), fingerprints.size() * sizeof(u64));
  file->publish();
}

}  // namespace halfstep::checkpoint
