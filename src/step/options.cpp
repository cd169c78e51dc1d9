#include "step/options.h"

#include <halfstep/optimizer.h>

#include "core/text.h"
#include "math/catalogue.h"
#include "math/scale_rule.h"

namespace halfstep {
namespace {

// The messages start as torch's do.

void check_size(const char* title, const char* name, double value) {
  require(value >= 0 && value <= math::kLargestFloat, "Invalid ", title, ": ", value, ". ", name,
          " must be finite and at least 0.");
}

void check_beta(int index, double value) {
  require(value >= 0 && value < 1, "Invalid beta parameter at index ", index, ": ", value,
          value == 1 ? ".0" : "", ". betas[", index, "] (beta", index + 1,
          ") must be at least 0 and under 1.");
}

}  // namespace

void validate(const Hyperparameters& h) {
  check_size("learning rate", "lr", h.lr);
  check_beta(0, h.beta1);
  check_beta(1, h.beta2);
  check_size("epsilon value", "eps", h.eps);
  check_size("weight_decay value", "weight_decay", h.weight_decay);
  check_size("momentum value", "momentum", h.momentum);
  require(h.dampening >= 0 && h.dampening <= 1, "Invalid dampening value: ", h.dampening,
          ". dampening must be between 0 and 1.");
  require(!h.nesterov || (h.momentum > 0 && h.dampening == 0),
          "Nesterov momentum requires a momentum and zero dampening, not ", h.momentum, " and ",
          h.dampening, ".");
}

std::vector<std::string> moment_names(const std::string& rule, const Hyperparameters& settings) {
  const auto names = math::moments_of(math::formula_for(rule, settings));
  return {names.begin(), names.end()};
}

void validate(const Options& options) {
  math::formula_for(options.rule, {});
  require(!(options.offload && is_external(options.rule)),
          "offload works with the built-in rules, not with an optimizer that is wrapped.");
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
  if (options.outer_scale) math::check_scale("The loss scaler's scale", *options.outer_scale);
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
