// Averages gradients over each data-parallel group.
//
// A rank enters either to step or to query the mean gradients. Ranks that entered to step answer
// queries until all ranks are stepping, so one rank may query alone.
#pragma once

#include <optional>
#include <vector>

#include "step/mean_reads.h"
#include "step/parallel_context.h"

namespace halfstep {

/// What the caller has done to its gradients since the last step.
struct GradientEdits {
  std::vector<double> factors;  ///< One per parameter, or empty.
  double clipped_by = 1;        ///< The part of the factors that came from clipping.
  u32 passes = 0;
  bool asked = false;  ///< The means were read, so a factor may depend on them.
  MeanReads reads;
};

/// One rank's gradient of one parameter, as the ranks compare it.
struct Contribution {
  double factor = 1;
  SentGradient sent;
  MeanReads::Dependence dependence;
  bool present = false;
  bool asked = false;
};

class GradientExchange {
 public:
  /// A rank with a `failure` only reports it to the others. A failure found here is stored there.
  GradientExchange(const ParallelContext& parallel, const SyncScope& scope, GradientEdits& edits,
                   std::optional<Failure>& failure);
  ~GradientExchange();
  GradientExchange(const GradientExchange&) = delete;
  GradientExchange& operator=(const GradientExchange&) = delete;

  /// Averages the gradients in the parameters' entries. Returns the factor that each still lacks.
  std::vector<double> for_step();
  /// Returns once the other ranks have entered a step or a query.
  void wait_for_others();
  /// The norm of each local parameter's mean gradient, without its factor.
  std::vector<std::optional<double>> norms(double norm_type);
  /// A copy of one mean in float32 or wider, without its factor.
  std::optional<Tensor> mean(std::size_t parameter, bool to_edit);

 private:
  using Requests = std::vector<std::optional<Request>>;  // One per data-parallel group.

  void ask(Requests requests);
  std::vector<Headers> exchange(const Requests& requests);
  /// The requests that can be answered now. Throws StepError for one that never can.
  std::vector<Request> due(std::size_t data_group, const Headers& headers, const Request& own);
  /// Collective. Why the elements that some rank asks for are no true mean. Empty if they are.
  std::string objection_to_reads(std::size_t data_group, const std::vector<Status>& ranks);
  void answer(std::size_t data_group, const Headers& headers, const std::vector<Request>& requests,
              const Request& own);
  void finish(std::size_t data_group, const Headers& headers);
  /// Collective. Returns the parameters whose gradients every rank has multiplied by its factor.
  std::vector<std::size_t> reconcile(std::size_t data_group);
  [[nodiscard]] Contribution contribution(std::size_t parameter) const;
  /// The parameters of the data-parallel group that this rank has a gradient for.
  [[nodiscard]] std::vector<std::size_t> own_gradients(std::size_t data_group) const;
  [[nodiscard]] u64 hash_of_edits(const DataGroup& data_group) const;
  std::vector<double> measure(Indices indices, double norm_type);

  const ParallelContext& parallel_;
  GradientSync& sync_;
  SyncScope scope_;
  GradientEdits& edits_;
  std::optional<Failure>& failure_;
  bool is_for_step_ = false;
  std::span<const DataGroup> data_groups_;
  std::vector<double> factors_;
  std::vector<std::optional<double>> norms_;
  std::optional<Tensor> mean_;
};

}  // namespace halfstep
