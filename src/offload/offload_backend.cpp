#include "offload/offload_backend.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/threads.h"
#include "core/cursor.h"
#include "core/stopwatch.h"
#include "core/text.h"

namespace halfstep::offload {
namespace {

constexpr const char* kHowToGoOn =
    " Some weights and state are a step ahead of the others. Load a checkpoint to go on.";

Segment without_moments(Segment segment) {
  std::ranges::fill(segment.moments, nullptr);
  std::ranges::fill(segment.scales, nullptr);
  return segment;
}

/// A pass that needs only a segment's weights, masters and averages.
Pass pass_of(const Segment& segment, std::span<const StridedLayout> layouts) {
  return {{without_moments(segment)}, {Operand{}}, {layouts.begin(), layouts.end()}};
}

}  // namespace

OffloadBackend::OffloadBackend(Device device, const Offload& offload, const Allocator& allocator,
                               double norm_type)
    : kernels_(cpu::chosen_kernels()),
      overlaps_(offload.overlap && device.type != DeviceType::cpu),
      ops_(make_device_ops(device, allocator)) {
  if (device.type != DeviceType::cpu) {
    stager_.emplace(device, offload.window_bytes);
    // The caller clears its gradients right after a step, so an overlap needs copies of them.
    if (offload.gradients || offload.overlap)
      gradients_.emplace(device, offload.window_bytes, norm_type);
  }
  decider_ = make_backend(gradients_ ? Device{} : device, allocator);
  if (offload.path.empty()) return;
  file_ = std::make_shared<StateFile>(offload.path);
  window_.emplace(*file_, offload.window_bytes);
}

std::shared_ptr<void> OffloadBackend::allocate(std::size_t bytes, Paging /*paging*/, int threads) {
  // After a fork, as for a DataLoader's worker, the next step would copy each shared page.
  return file_ ? file_->allocate(bytes) : cpu::allocate_unshared(bytes, threads);
}

std::size_t OffloadBackend::buffer_bytes() const {
  background_.wait(std::nullopt);  // The update may allocate the window.
  return decider_->buffer_bytes() + (window_ ? window_->bytes() : 0) +
         (stager_ ? stager_->bytes() : 0) + (gradients_ ? gradients_->buffer_bytes() : 0);
}

void OffloadBackend::set_stream(void* stream) {
  decider_->set_stream(stream);
  ops_->set_stream(stream);
}

void OffloadBackend::release_work() {
  background_.wait(std::nullopt);
  decider_->release_work();
}

void OffloadBackend::release_buffers() {
  release_work();
  if (window_) window_->release();
  if (stager_) stager_->release();
  if (gradients_) gradients_->release();
  if (file_) file_->unmap_pages();
}

void OffloadBackend::raise_failure() {
  if (background_.is_running() || failure_.empty() || std::exchange(is_raised_, true)) return;
  throw Error(cat("An update failed half-way. ", failure_, kHowToGoOn));
}

void OffloadBackend::check_intact() {
  if (file_) file_->check_process();
  background_.wait(std::nullopt);
  is_raised_ = !failure_.empty();
  require<StepError>(failure_.empty(), "The optimizer cannot step or save, since an update ",
                     "failed half-way. ", failure_, kHowToGoOn);
}

void OffloadBackend::mark_restored() {
  background_.wait(std::nullopt);
  failure_.clear();
  is_raised_ = false;
}

void OffloadBackend::attempt(const std::function<void()>& change) {
  try {
    if (failure_.empty()) change();
  } catch (const Error& error) {
    failure_ = error.what();
  } catch (const std::exception& error) {
    failure_ = cat("The cause is ", error.what(), ".");
  }
}

void OffloadBackend::prepare(const Work& work, int threads) {
  std::span<const Operand> gradients = work.gradients;
  if (gradients_) {
    on_host_.assign(gradients.begin(), gradients.end());
    Marker ready;
    try {
      for (std::size_t s = 0; s < on_host_.size(); ++s) {
        if (!on_host_[s].present || on_host_[s].on_host) continue;
        if (!ready) ready = ops_->mark();
        const Range range{work.segments[s].begin, work.segments[s].begin + work.segments[s].count};
        on_host_[s] =
            gradients_->send(s, {on_host_[s], work.layouts, range}, nullptr, ready, {}, threads)
                .operand;
      }
    } catch (...) {
      gradients_->wait();  // Nothing keeps these gradients alive.
      throw;
    }
    gradients_->wait();
    measured_.resize(on_host_.size());
    borrows_ = false;
    for (std::size_t s = 0; s < on_host_.size(); ++s) {
      measured_[s] = gradients_->totals(s, on_host_[s]);
      borrows_ = borrows_ || (on_host_[s].present && measured_[s] == nullptr);
    }
    gradients = on_host_;
  }
  if (stager_) stager_->reserve(work.segments, gradients);
}

Work OffloadBackend::to_decide(Work work) const {
  work.only_decides = true;
  if (gradients_ && !work.segments.empty()) {  // A rank that has failed takes part with none.
    work.gradients = on_host_;
    work.measured = measured_;
  }
  return work;
}

void OffloadBackend::plan_update(const Work& work) {
  const auto settings = record_.settings.empty() ? work.group_settings : record_.settings;
  settings_.assign(settings.begin(), settings.end());
  pass_.settings = settings_;
  pass_.groups = record_.groups;
  pass_.layouts.assign(work.layouts.begin(), work.layouts.end());
  pass_.segments.clear();
  pass_.gradients.clear();
  pass_.stats.clear();
  const bool averages = record_.decision.control.ema_rate != 0;
  for (const std::size_t s : background_.order(work.segments.size())) {
    const Segment& segment = work.segments[s];
    const Operand& gradient = work.gradients[s];
    if (gradient.present ? segment.deferred : !averages || segment.average == nullptr) continue;
    pass_.segments.push_back(gradient.present ? segment : without_moments(segment));
    pass_.gradients.push_back(gradient);
    pass_.stats.push_back(s);
  }
}

void OffloadBackend::update(const Work& given) {
  const Work work = to_decide(given);
  decider_->update(work);
  record_ = decider_->record(0);
  if (record_.decision.verdict != math::Verdict::update) return;
  Stopwatch timer;
  threads_ = work.threads;
  const bool with_stats = work.stats == math::StatsDepth::weights;
  const bool overlaps = overlaps_ && !with_stats;  // The step's log line needs those stats.
  attempt([&] {
    cpu::count_steps(work);
    plan_update(work);
    if (gradients_) wait_for_weights();  // Otherwise the host has waited for the GPU's decision.
    if (!overlaps) return apply(pass_, with_stats, [](const Pass&) {});
    background_.start(pass_, [this] {
      attempt([this] { apply(pass_, false, [this](const Pass& b) { background_.land(b); }); });
    });
  });
  record_.timings.update += timer.lap();
}

void OffloadBackend::run_pass(const Pass& pass) {
  Stopwatch timer;
  background_.wait(std::nullopt);
  attempt([&] {
    wait_for_weights();
    apply(pass, !pass.stats.empty(), [](const Pass&) {});
  });
  record_.timings.update += timer.lap();
}

void OffloadBackend::wait_for_weights() {
  background_.wait(std::nullopt);
  ops_->join();
  ops_->finish();
}

void OffloadBackend::stream(const Pass& pass, bool writes_state, const VisitBatch& visit,
                            const VisitBatch& landed) {
  const auto with_state = [&](const Pass& batch) {
    stager_ ? stager_->run(batch, visit, landed) : visit(batch);
  };
  window_ ? window_->run(pass, writes_state, with_state) : with_state(pass);
}

void OffloadBackend::apply(const Pass& pass, bool with_stats, const VisitBatch& landed) {
  const auto update_batch = [&](const Pass& batch) {
    i64 elements = 0;
    for (const Segment& segment : batch.segments) elements += segment.count;
    cpu::run_pass(kernels_, batch, record_.decision.control.ema_rate,
                  with_stats ? record_.tensor_stats.data() : nullptr,
                  cpu::worker_count(threads_, elements), chunks_);
  };
  stream(pass, true, update_batch, landed);
}

std::shared_ptr<void> OffloadBackend::copy_master(const Segment& segment,
                                                  std::span<const StridedLayout> layouts) {
  auto copy = ops_->allocate(master_bytes(segment));
  Pass pass = pass_of(segment, layouts);
  pass.segments[0].average = nullptr;
  const std::size_t size = size_of(real_dtype(segment.weight.dtype));
  const auto read = [&](const Pass& batch) {
    for (const Segment& piece : batch.segments) {
      const auto masters = cpu::allocate_host(master_bytes(piece), Paging::on_write, 0);
      cpu::read_master(piece, batch.layouts, masters.get());
      ops_->upload(at_offset<char>(copy.get(), (piece.begin - segment.begin) * size), masters.get(),
                   master_bytes(piece));
    }
  };
  wait_for_weights();
  stream(pass, false, read, {});
  return copy;
}

void OffloadBackend::edit_state(const Segment& segment, std::span<const StridedLayout> layouts,
                                void (*edit)(const Segment&, std::span<const StridedLayout>)) {
  const auto edit_batch = [&](const Pass& batch) {
    for (const Segment& piece : batch.segments) edit(piece, batch.layouts);
  };
  wait_for_weights();
  attempt([&] { stream(pass_of(segment, layouts), true, edit_batch, {}); });
  raise_failure();
}

void OffloadBackend::start_average(const Segment& segment, std::span<const StridedLayout> layouts) {
  edit_state(segment, layouts, [](const Segment& piece, std::span<const StridedLayout> strided) {
    cpu::read_master(piece, strided, piece.average);
  });
}

void OffloadBackend::reset_master(const Segment& segment, std::span<const StridedLayout> layouts) {
  edit_state(segment, layouts, cpu::reset_master);
}

}  // namespace halfstep::offload
