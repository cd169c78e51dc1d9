#include "backend/cuda/gpu_backend.h"

#include <algorithm>

#include "core/cursor.h"

namespace halfstep::cuda {
namespace {

/// The weight stats take this many chunks at a time: 64 MiB of float32 masters.
constexpr i64 kChunksAtOnce = 512;

StridedLayout strided_of(const Segment& segment, std::span<const StridedLayout> layouts) {
  return segment.weight.strided == kContiguous ? StridedLayout{} : layouts[segment.weight.strided];
}

/// Notes which kernels the segment needs.
void add_formula(StepArgs& args, const Segment& segment, const Operand& gradient) {
  (segment.low_precision                ? args.low_precision_formulas
   : is_plain(segment.weight, gradient) ? args.plain_formulas
                                        : args.other_formulas) |= 1U << segment.formula;
}

}  // namespace

// The caller's stream is not known yet, so its allocator cannot serve for the resident block.
GpuBackend::GpuBackend(Device device, const Allocator& allocator)
    : queue_(device, allocator), resident_(allocate_device(sizeof(Resident))) {
  write(resident(), Resident{});
}

GpuBackend::~GpuBackend() {
  try {
    const auto scope = queue_.enter();
    queue_.wait_idle();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that failed runs nothing more.
  }
}

std::shared_ptr<void> GpuBackend::allocate(std::size_t bytes, Paging /*paging*/, int /*threads*/) {
  const auto scope = queue_.enter();
  queue_.refuse_capture("Making a parameter's state");
  auto memory = queue_.allocate(bytes);
  HALFSTEP_CUDA(cudaMemsetAsync(memory.get(), 0, bytes, queue_.stream()));
  queue_.mark();
  return memory;
}

std::size_t GpuBackend::buffer_bytes() const {
  std::size_t bytes =
      sizeof(Resident) + copies_bytes_ + pass_table_bytes_ + (tables_ ? tables_->bytes : 0);
  for (const InFlightStep& in_flight : in_flight_steps_) bytes += in_flight.capacity;
  return bytes;
}

Tensor GpuBackend::loss_scale() {
  const auto scope = queue_.enter();
  queue_.stream();  // The caller will read the scale on its stream.
  return {{&resident()->control.loss_scale, DType::float64, {}, {}, queue_.device()}, resident_};
}

std::size_t GpuBackend::in_flight_index(int age) const {
  return (launched_ + in_flight_steps_.size() - 1 - age) % in_flight_steps_.size();
}

void GpuBackend::note(Event InFlightStep::* event) {
  if (!capturing_step_) (next_in_flight().*event).record(queue_.stream());
}

// The step that last used this in-flight slot is over: its record was read `kLag` steps after it.
void GpuBackend::queue_input(const Work& work) {
  InFlightStep& in_flight = next_in_flight();
  const Packing& packing = tables_->packing;
  const std::size_t bytes = packing.input_bytes + packing.result_bytes;
  // Pinning may wait for the device, so the first step does it for all in-flight slots.
  for (InFlightStep& each : in_flight_steps_) {
    if (each.pinned && (&each != &in_flight || bytes <= each.capacity)) continue;
    each.pinned = allocate_pinned(bytes);
    each.capacity = bytes;
  }
  in_flight.packing = packing;
  in_flight.stats = work.stats;
  packing.write_input(work, in_flight.pinned.get());
  note(&InFlightStep::started);
  HALFSTEP_CUDA(cudaMemcpyAsync(tables_->input, in_flight.pinned.get(), packing.input_bytes,
                                cudaMemcpyHostToDevice, queue_.stream()));
}

// A graph gets gradient addresses of its own, and shares the hyperparameters, which may change.
void GpuBackend::capture_input(const Work& work) {
  const Packing& packing = tables_->packing;
  std::vector<char> input(packing.input_bytes);
  packing.write_input(work, input.data());
  const auto own = queue_.allocate(input.size());
  queue_.upload(own.get(), input.data(), input.size());
  queue_.upload(tables_->input, input.data(), packing.lr_sources_at);
  packing.point_at_input(args_, own.get());
  graph_memory_.push_back(own);
  graph_memory_.push_back(tables_);
  tables_captured_ = true;
}

bool GpuBackend::takes_weight_stats() const {
  return args_.stats == math::StatsDepth::weights && args_.state_on_device;
}

void GpuBackend::make_room_for_copies(const Work& work) {
  slot_bytes_ = 0;
  for (const Segment& segment : work.segments) {
    const auto size = static_cast<i64>(size_of(real_dtype(segment.weight.dtype)));
    slot_bytes_ = larger(slot_bytes_, divide_up(smaller(segment.count, kChunk) * size, 64) * 64);
  }
  const i64 bytes = smaller(args_.chunk_count, kChunksAtOnce) * slot_bytes_;
  if (bytes <= copies_bytes_) return;
  auto more = queue_.allocate(bytes);
  // The old copies are idle, since new sizes mean new tables.
  copies_ = std::move(more);
  copies_bytes_ = bytes;
}

Slots GpuBackend::measure(const Work& work) {
  const auto scope = queue_.enter();
  capturing_step_ = queue_.capturing();
  if (!tables_ || !tables_->suits(work)) {
    release_work();
    tables_ = std::make_shared<Tables>(work, queue_);
  }
  args_ = tables_->args;
  args_.settings = work.settings;
  args_.header = work.header;
  args_.all_plain = true;
  for (std::size_t s = 0; s < work.segments.size(); ++s) {
    const Operand& gradient = work.gradients[s];
    if (!gradient.present) continue;
    args_.all_plain = args_.all_plain && is_plain(gradient);
    add_formula(args_, work.segments[s], gradient);
  }
  args_.state_on_device = !work.only_decides;
  args_.stats = work.stats;
  if (takes_weight_stats()) make_room_for_copies(work);
  args_.epoch = epoch_;
  args_.resident = resident();
  if (capturing_step_) {
    capture_input(work);
  } else {
    queue_input(work);
  }

  cudaStream_t stream = queue_.stream();
  const auto bytes = static_cast<std::size_t>(math::bytes_per_rank(work.settings));
  void* own_slot = math::header_of(args_.slots, work.settings, work.settings.rank);
  HALFSTEP_CUDA(cudaMemsetAsync(own_slot, 0, bytes, stream));
  launch_measure(args_, queue_.multiprocessors(), stream);
  note(&InFlightStep::measured);
  return {args_.slots, bytes, queue_.device(), stream};
}

void GpuBackend::decide(const Work& /*work*/) {
  const auto scope = queue_.enter();
  note(&InFlightStep::combined);
  launch_decide(args_, queue_.stream());
  note(&InFlightStep::decided);
}

void GpuBackend::queue_update(const StepArgs& args, bool with_stats) {
  cudaStream_t stream = queue_.stream();
  const i64 at_once = with_stats ? kChunksAtOnce : args.chunk_count;
  for (i64 first = 0; first < args.chunk_count; first += at_once) {
    StepArgs part = args;
    part.chunks += first;
    part.chunk_count = smaller(at_once, args.chunk_count - first);
    if (with_stats) launch_weight_stats(part, copies_.get(), slot_bytes_, false, stream);
    launch_update(part, stream);
    launch_low_precision_update(part, stream);
    if (with_stats) launch_weight_stats(part, copies_.get(), slot_bytes_, true, stream);
  }
  if (args.settings.averages && args.state_on_device && args.chunk_count > 0)
    launch_average(args, stream);
}

void GpuBackend::queue_result(InFlightStep& in_flight) {
  const bool may_stats = args_.stats != math::StatsDepth::none || args_.settings.skips_spikes;
  const Packing& packing = in_flight.packing;
  HALFSTEP_CUDA(cudaMemcpyAsync(in_flight.result(), tables_->args.decision,
                                may_stats ? packing.result_bytes : packing.tensor_stats_at,
                                cudaMemcpyDeviceToHost, queue_.stream()));
  in_flight.finished.record(queue_.stream());
  queue_.mark();
}

void GpuBackend::update(const Work& work) {
  const auto scope = queue_.enter();
  const bool may_stats = work.stats != math::StatsDepth::none || work.settings.skips_spikes;
  if (may_stats) launch_stats(args_, queue_.multiprocessors(), queue_.stream());
  queue_update(args_, takes_weight_stats());
  if (capturing_step_) return;
  queue_result(next_in_flight());
  ++launched_;
}

StepArgs GpuBackend::upload(const Pass& pass, std::span<const Chunk> chunks) {
  const std::vector<Segment>& segments = pass.segments;
  std::vector<char> image;
  Cursor cursor;
  const auto place = [&](const auto& table) {
    const auto bytes = std::as_bytes(std::span(table));
    const std::size_t at = cursor.take(bytes.size());
    image.resize(cursor.end());
    std::ranges::copy(bytes, at_offset<std::byte>(image.data(), at));
    return at;
  };
  const std::array at{place(segments),       place(chunks),        place(pass.layouts),
                      place(pass.gradients), place(pass.settings), place(pass.groups)};
  const auto old_tables = pass_tables_;  // The last pass may read them until the upload has ended.
  if (image.size() > pass_table_bytes_) {
    pass_tables_ = queue_.allocate(2 * image.size());
    pass_table_bytes_ = 2 * image.size();
  }
  void* base = pass_tables_.get();
  queue_.upload(base, image.data(), image.size());

  StepArgs args{};
  args.state_on_device = true;
  args.settings.averages = std::ranges::any_of(
      segments, [](const Segment& segment) { return segment.average != nullptr; });
  args.resident = resident();
  args.decision = args_.decision;
  args.segment_count = std::ssize(segments);
  args.chunk_count = std::ssize(chunks);
  args.segments = at_offset<Segment>(base, at[0]);
  args.chunks = at_offset<Chunk>(base, at[1]);
  args.layouts = at_offset<StridedLayout>(base, at[2]);
  args.gradients = at_offset<Operand>(base, at[3]);
  args.resolved = at_offset<math::Settings>(base, at[4]);
  args.groups = at_offset<math::GroupDecision>(base, at[5]);
  for (std::size_t s = 0; s < segments.size(); ++s)
    add_formula(args, segments[s], pass.gradients[s]);
  args.eight_bit_formulas = args.wider_formulas = args.low_precision_formulas;
  return args;
}

void GpuBackend::run_pass(const Pass& pass) {
  const auto scope = queue_.enter();
  const std::vector<Chunk> chunks = cut_into_chunks(pass.segments);
  const StepArgs args = upload(pass, chunks);
  if (pass.stats.empty()) queue_update(args, false);
  for (std::size_t s = 0; s < pass.stats.size(); ++s) {
    const auto own = std::ranges::equal_range(chunks, static_cast<i32>(s), {}, &Chunk::segment);
    StepArgs part = args;
    part.chunks += own.begin() - chunks.begin();
    part.chunk_count = std::ssize(own);
    // The kernel adds the segment's place in the pass.
    part.tensor_stats =
        args_.tensor_stats + (static_cast<i64>(pass.stats[s]) - static_cast<i64>(s));
    queue_update(part, true);
  }
  queue_.mark();
}

void GpuBackend::end_passes() {
  const auto scope = queue_.enter();
  queue_result(in_flight_steps_[in_flight_index(0)]);
}

const StepRecord& GpuBackend::record(int age) {
  const auto scope = queue_.enter();
  const InFlightStep& in_flight = in_flight_steps_[in_flight_index(age)];
  in_flight.finished.wait_on_host();
  in_flight.packing.read_result(in_flight.result(), in_flight.stats, record_);
  record_.timings = {.measure = in_flight.measured.seconds_since(in_flight.started),
                     .combine = in_flight.combined.seconds_since(in_flight.measured),
                     .decide = in_flight.decided.seconds_since(in_flight.combined),
                     .update = in_flight.finished.seconds_since(in_flight.decided)};
  return record_;
}

const StepRecord* GpuBackend::replayed_record() {
  if (graph_memory_.empty()) return nullptr;
  const auto scope = queue_.enter();
  const Resident now = read(resident());
  record_ = {};
  if (now.stale_replays != 0) {
    write(&resident()->stale_replays, u64{0});
    record_.decision.verdict = math::Verdict::refused;
    record_.decision.refusal = math::Refusal::stale_graph;
    return &record_;
  }
  if (!tables_captured_) return nullptr;
  std::vector<char> result(tables_->packing.result_bytes);
  queue_.download(result.data(), tables_->args.decision, result.size());
  tables_->packing.read_result(result.data(), math::StatsDepth::none, record_);
  const bool any_ran = record_.decision.loss_scale != 0;
  return any_ran ? &record_ : nullptr;
}

void GpuBackend::set_group_settings(std::size_t group, const math::Settings& values) {
  if (!tables_captured_) return;
  const auto scope = queue_.enter();
  // Recorded in a graph, the write would undo every later change. The capture uploads it instead.
  if (queue_.capturing()) return;
  launch_write(static_cast<math::Settings*>(tables_->input) + group, values, queue_.stream());
  queue_.mark();
}

void GpuBackend::release_work() {
  const auto scope = queue_.enter();
  if (tables_captured_) {
    write(&resident()->epoch, epoch_ + 1);
    ++epoch_;
    tables_captured_ = false;
  }
  queue_.wait_idle();
  tables_.reset();
}

std::shared_ptr<void> GpuBackend::copy_master(const Segment& segment,
                                              std::span<const StridedLayout> layouts) {
  const auto scope = queue_.enter();
  queue_.refuse_capture("Copying a master");
  auto copy = queue_.allocate(master_bytes(segment));
  launch_read_master(segment, strided_of(segment, layouts), copy.get(), queue_.stream());
  queue_.mark();
  return copy;
}

void GpuBackend::start_average(const Segment& segment, std::span<const StridedLayout> layouts) {
  const auto scope = queue_.enter();
  launch_read_master(segment, strided_of(segment, layouts), segment.average, queue_.stream());
  queue_.mark();
}

void GpuBackend::reset_master(const Segment& segment, std::span<const StridedLayout> layouts) {
  const auto scope = queue_.enter();
  if (keeps_whole(segment)) {
    Segment bare = segment;
    bare.extra = nullptr;
    launch_read_master(bare, strided_of(segment, layouts), segment.extra, queue_.stream());
  } else if (segment.extra != nullptr && segment.count > 0) {
    const std::size_t bytes = segment.count * extra_size(segment.weight.dtype);
    HALFSTEP_CUDA(cudaMemsetAsync(segment.extra, 0, bytes, queue_.stream()));
  }
  queue_.mark();
}

bool GpuBackend::capturing() {
  const auto scope = queue_.enter();
  return queue_.capturing();
}

}  // namespace halfstep::cuda
