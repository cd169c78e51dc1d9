#include "step/options.h"

#include <halfstep/adamw.h>

#include "core/text.h"
#include "math/scale_rule.h"

namespace halfstep {
namespace {

void check_size(const char* name, double value) {
  require(value >= 0 && value <= math::kLargestFloat, name, " must be finite and at least 0, not ",
          value, ".");
}

void check_beta(const char* name, double value) {
  require(value >= 0 && value < 1, name, " must be at least 0 and under 1, not ", value, ".");
}

}  // namespace

void validate(const Hyperparameters& h) {
  check_size("lr", h.lr);
  check_beta("betas[0] (beta1)", h.beta1);
  check_beta("betas[1] (beta2)", h.beta2);
  check_size("eps", h.eps);
  check_size("weight_decay", h.weight_decay);
}

void validate(const Options& options) {
  if (const auto norm = options.max_grad_norm) {
    require(*norm > 0, "max_grad_norm must be over 0, not ", *norm,
            ". Leave it unset for no clipping.");
  }
  require(options.norm_type >= 1, "norm_type must be at least 1, or infinity, not ",
          options.norm_type, ".");
  if (const auto steps = options.max_skipped_steps) {
    require(*steps >= 1, "max_skipped_steps must be at least 1, not ", *steps, ".");
  }
  if (const auto* scale = std::get_if<double>(&options.loss_scale)) {
    math::check_scale("loss_scale", *scale);
  }
  const auto* dynamic = std::get_if<std::shared_ptr<DynamicLossScale>>(&options.loss_scale);
  require(dynamic == nullptr || *dynamic != nullptr, "loss_scale is a null pointer.");
}

void validate(const StepOptions& options) {
  math::check_scale("grad_multiplier", options.grad_multiplier);
  require(options.threads >= 0, "threads must be at least 0, not ", options.threads, ".");
}

void validate(const RunState& state) {
  for (const i64 count : {state.steps, state.hopeless_skips}) {
    require(count >= 0 && count < math::kLargestCount,
            "A saved count of steps must be between 0 and 2^62, not ", count, ".");
  }
  if (state.loss_scale_override) {
    math::check_scale("loss_scale_override", *state.loss_scale_override);
  }
}

}  // namespace halfstep
