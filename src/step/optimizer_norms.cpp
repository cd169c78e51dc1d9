// The public calls that measure and clip gradients outside a step.
#include <halfstep/optimizer.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "step/norms.h"
#include "step/options.h"
#include "step/stepper.h"

namespace halfstep {

std::vector<std::optional<double>> Optimizer::grad_norms(int threads) {
  Parts& p = *parts_;
  std::vector<std::optional<double>> norms;
  p.with_averages(
      threads, [&] { check_steppable(p.parameters); },
      [&](int team_size, double factor) {
        norms = norm_of_each(p.team, p.parameters, p.bench, p.options.norm_type, factor, team_size);
      });
  const double scale = loss_scale();
  for (auto& norm : norms) {
    if (norm) *norm /= scale;
  }
  return norms;
}

bool Optimizer::is_averaged(std::size_t parameter) const {
  return std::ranges::any_of(parts_->team.pools(), [&](const Pool* pool) {
    return std::ranges::binary_search(pool->parameters, parameter);
  });
}

std::vector<std::optional<double>> Optimizer::mean_norms(double norm_type, int threads) {
  validate(Options{.norm_type = norm_type});
  std::vector<std::optional<double>> norms;
  parts_->ask(threads, [&](Meeting& meeting) { norms = meeting.norms(norm_type); });
  return norms;
}

std::optional<Tensor> Optimizer::mean_gradient(std::size_t parameter, bool to_edit, int threads) {
  require(is_averaged(parameter), "No data group averages parameter ", parameter, ".");
  std::optional<Tensor> mean;
  parts_->ask(threads, [&](Meeting& meeting) { mean = meeting.mean(parameter, to_edit); });
  return mean;
}

double Optimizer::clip_gradients(double max_norm, double norm_type, int threads,
                                 std::span<const std::optional<double>> known) {
  Parts& p = *parts_;
  const auto check = [&] {
    require(max_norm >= 0, "max_norm must be at least 0, not ", max_norm, ".");
    validate(Options{.norm_type = norm_type});
    require(p.shards() == nullptr, "Under ZeRO no rank has the averaged gradients to clip. Give ",
            "the optimizer a max_grad_norm.");
    require(p.edits.factors.empty(), "Gradients with factors cannot be clipped in place.");
    check_writable(p.parameters.entries());
  };
  double norm = 0;
  p.with_averages(threads, check, [&](int team_size, double /*factor*/) {
    threads = team_size;
    norm = norm_of_all(p.team, p.parameters, p.bench, norm_type, max_norm, known, threads);
  });
  // As in torch, a NaN norm makes all gradients NaN; but no limit leaves them alone.
  const double factor = max_norm / (norm + 1e-6);
  if (!std::isinf(max_norm) && !(factor >= 1))
    scale_gradients(p.parameters.entries(), p.bench, factor, threads);
  return norm;
}

}  // namespace halfstep
