// The step for state that is not beside its weights: on the host for a GPU's, or in a file.
//
// Another back end measures and decides, where the gradients are. The CPU then updates in batches,
// for which a FileWindow fetches the state and a WeightStager the weights. Nothing is speculative.
//
// An update that fails half-way throws nothing within the step, since other ranks may be waiting
// for this one. See `raise_failure`.
#pragma once

#include "backend/backend.h"
#include "offload/background_update.h"
#include "offload/file_window.h"
#include "offload/host_gradients.h"
#include "offload/weight_stager.h"

namespace halfstep::offload {

class OffloadBackend final : public Backend {
 public:
  /// On the CPU, `offload` must have a path.
  OffloadBackend(Device device, const Offload& offload, const Allocator& allocator,
                 double norm_type);
  ~OffloadBackend() override { background_.wait(std::nullopt); }
  OffloadBackend(const OffloadBackend&) = delete;
  OffloadBackend& operator=(const OffloadBackend&) = delete;

  /// Null unless a GPU's gradients come to the host before the decision.
  [[nodiscard]] HostGradients* host_gradients() { return gradients_ ? &*gradients_ : nullptr; }
  /// Null unless the state is in a file.
  [[nodiscard]] StateFile* file() const { return file_.get(); }

  /// Call before `measure`. Does all that may fail, and that the other ranks can still hear of.
  void prepare(const Work& work, int threads);
  /// Waits for the update of one segment's weights, or for all of it. Throws nothing.
  void wait(std::optional<std::size_t> segment) { background_.wait(segment); }
  /// Whether the update reads gradients that the caller may free or write after the step.
  [[nodiscard]] bool borrows_gradients() const { return borrows_; }
  /// Throws Error, once, for an update that is known to have failed half-way.
  void raise_failure();
  /// Waits, and throws StepError from such a failure on, until `mark_restored`.
  void check_intact();
  void mark_restored();
  /// Frees the buffers, which the next step allocates again.
  void release_buffers();

  std::shared_ptr<void> allocate(std::size_t bytes, Paging paging, int threads) override;
  [[nodiscard]] std::size_t page_bytes() const override { return file_ ? StateFile::kPage : 0; }
  [[nodiscard]] std::size_t buffer_bytes() const override;

  math::Control control() override { return decider_->control(); }
  void set_control(const math::Control& control) override { decider_->set_control(control); }
  math::NormHistory history() override { return decider_->history(); }
  void set_history(const math::NormHistory& history) override { decider_->set_history(history); }
  Tensor loss_scale() override { return decider_->loss_scale(); }

  Slots measure(const Work& work) override { return decider_->measure(to_decide(work)); }
  void decide(const Work& work) override { decider_->decide(to_decide(work)); }
  void update(const Work& work) override;
  void run_pass(const Pass& pass) override;
  void end_passes() override {}
  const StepRecord& record(int /*age*/) override { return record_; }
  const void* tensor_stats() override { return record_.tensor_stats.data(); }

  std::shared_ptr<void> copy_master(const Segment& segment,
                                    std::span<const StridedLayout> layouts) override;
  void start_average(const Segment& segment, std::span<const StridedLayout> layouts) override;
  void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) override;

  void set_stream(void* stream) override;
  bool capturing() override { return ops_->capturing(); }
  void release_work() override;

 private:
  [[nodiscard]] Work to_decide(Work work) const;
  /// Copies into `pass_` what the update needs, since the caller's tables may change meanwhile.
  void plan_update(const Work& work);
  /// Waits until nothing else uses the weights.
  void wait_for_weights();
  /// Gives `visit` batches that are wholly in host memory. For `landed`, see WeightStager::run.
  void stream(const Pass& pass, bool writes_state, const VisitBatch& visit,
              const VisitBatch& landed);
  void apply(const Pass& pass, bool with_stats, const VisitBatch& landed);
  /// Runs `change` unless an earlier one has failed, and keeps its error.
  void attempt(const std::function<void()>& change);
  /// Calls `edit` on pieces of the segment, whose weights, masters and averages are on the host.
  void edit_state(const Segment& segment, std::span<const StridedLayout> layouts,
                  void (*edit)(const Segment&, std::span<const StridedLayout>));

  const cpu::Kernels& kernels_;
  bool overlaps_;
  std::unique_ptr<Backend> decider_;
  std::unique_ptr<DeviceOps> ops_;  // On the weights' device and the caller's stream.
  std::shared_ptr<StateFile> file_;
  std::optional<FileWindow> window_;
  std::optional<WeightStager> stager_;
  std::optional<HostGradients> gradients_;

  // With `gradients_`, each segment's gradient on the host, and its totals.
  std::vector<Operand> on_host_;
  std::vector<const math::Totals*> measured_;
  bool borrows_ = false;

  // The background thread has these while it runs. The caller only reads the record then.
  StepRecord record_;
  Pass pass_;
  std::vector<math::Settings> settings_;
  std::vector<Chunk> chunks_;
  int threads_ = 0;
  std::string failure_;
  bool is_raised_ = false;

  mutable BackgroundUpdate background_;
};

}  // namespace halfstep::offload
