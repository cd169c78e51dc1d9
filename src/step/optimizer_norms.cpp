// The public calls that measure and clip gradients outside a step.
#include <halfstep/optimizer.h>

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
      [&](int team_size) {
        norms = norm_of_each(p.team, p.parameters, p.bench, p.options.norm_type, team_size);
      });
  const double scale = loss_scale();
  for (auto& norm : norms) {
    if (norm) *norm /= scale;
  }
  return norms;
}

double Optimizer::clip_gradients(double max_norm, double norm_type, int threads) {
  Parts& p = *parts_;
  const auto check = [&] {
    require(max_norm >= 0, "max_norm must be at least 0, not ", max_norm, ".");
    validate(Options{.norm_type = norm_type});
    require(p.shards() == nullptr, "Under ZeRO no rank has the averaged gradients to clip. Give ",
            "the optimizer a max_grad_norm.");
    check_writable(p.parameters);
  };
  double norm = 0;
  p.with_averages(threads, check, [&](int team_size) {
    threads = team_size;
    norm = norm_of_all(p.team, p.parameters, p.bench, norm_type, max_norm, threads);
  });
  // As in torch, a NaN norm makes all gradients NaN; but no limit leaves them alone.
  const double factor = max_norm / (norm + 1e-6);
  if (!std::isinf(max_norm) && !(factor >= 1))
    scale_gradients(p.parameters, p.bench, factor, threads);
  return norm;
}

}  // namespace halfstep
