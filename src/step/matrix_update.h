// Updates the groups whose rule is Muon: a pass that moves the momentum on, Newton-Schulz on each
// matrix's owner, and a pass that moves the weights.
#pragma once

#include "muon/newton_schulz.h"
#include "muon/schedule.h"
#include "step/parallel_context.h"

namespace halfstep {

class MatrixUpdate {
 public:
  MatrixUpdate(const Options& options, const Parameters& parameters,
               const ParallelContext& parallel, DeviceContext& device)
      : library_(options.matrix_library),
        parameters_(parameters),
        parallel_(parallel),
        device_(device) {}

  /// Call when the parameters or their layout change.
  void forget();
  /// Frees the memory that `prepare` allocates. The device must be idle.
  void release_scratch();
  /// Collective, before a step's decision. Picks the owners anew if any rank has gradients for
  /// others than last time. A rank that has `failed` only says so.
  void assign_owners(bool failed);
  /// Local, after `assign_owners`. Allocates all that `run` needs, so that it cannot fail halfway.
  void prepare(int threads);
  /// Collective, once the back end has decided to update.
  void run(const Work& work, const StepRecord& record);

  [[nodiscard]] std::size_t bytes() const { return scratch_.bytes(); }

 private:
  /// A block of a matrix, with what decides which others it can be batched with.
  struct Block {
    std::tuple<i32, DType, i64, i64> kind;  // Its group, dtype, rows and columns.
    TensorView view;
  };

  [[nodiscard]] std::vector<std::size_t> stepped() const;
  [[nodiscard]] char* at(muon::ScratchAddress address) const;
  /// The phase's blocks, in batches.
  [[nodiscard]] std::vector<std::vector<Block>> batches_of(const muon::Phase& phase) const;
  [[nodiscard]] Pass pass_of(std::span<const muon::Job> jobs, bool first, const Work& work) const;
  void move(std::span<const muon::Packing> packings, bool packs, int threads);
  void orthogonalise(const muon::Phase& phase, int threads, const std::function<void()>& meanwhile);

  const MatrixLibrary& library_;
  const Parameters& parameters_;
  const ParallelContext& parallel_;
  DeviceContext& device_;
  std::optional<std::vector<std::size_t>> assigned_;  // The parameters that the schedule is for.
  std::vector<muon::Holding> holdings_;
  muon::Schedule schedule_;
  Buffer scratch_;
  std::shared_ptr<void> memory_;  // Set once `prepare` has succeeded.
};

}  // namespace halfstep
