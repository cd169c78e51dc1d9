#include "step/options.h"

#include <halfstep/optimizer.h>

#include "backend/cpu/threads.h"
#include "core/text.h"
#include "math/rule_table.h"
#include "math/scale_rule.h"
#include "math/spike.h"

namespace halfstep {

int threads_for(int asked) { return asked > 0 ? asked : cpu::step_threads(0); }

void validate(const SpikeGuard& guard) {
  require(guard.sigmas > 0 && guard.sigmas < math::kInfinity,
          "The spike guard's sigmas must be finite and over 0, not ", guard.sigmas, ".");
  require(guard.min_ratio >= 1 && guard.min_ratio < math::kInfinity,
          "The spike guard's min_ratio must be finite and at least 1, not ", guard.min_ratio, ".");
  require(guard.window >= 2 && guard.window <= math::kMostRecentNorms,
          "The spike guard's window must be from 2 to ", math::kMostRecentNorms, ", not ",
          guard.window, ".");
  require(guard.armed_after >= 2 && guard.armed_after <= guard.window,
          "The spike guard's armed_after must be from 2 to its window, ", guard.window, ", not ",
          guard.armed_after, ".");
  require(guard.patience >= 1, "The spike guard's patience must be at least 1, not ",
          guard.patience, ".");
}

void validate(const Ema& ema) {
  require(ema.decay >= 0 && ema.decay < 1, "The EMA's decay must be at least 0 and under 1, not ",
          ema.decay, ".");
  require(ema.every >= 1, "The EMA's `every` must be at least 1, not ", ema.every, ".");
}

void validate(const Offload& offload) {
  require(offload.window_bytes >= Offload::kLeastWindowBytes, "window_bytes must be at least ",
          Offload::kLeastWindowBytes, ", which is 8 MiB, not ", offload.window_bytes, ".");
  require(offload.path.find('\0') == std::string::npos, "The offload path has a zero byte.");
}

void validate(const Options& options) {
  if (options.offload) validate(*options.offload);
  if (options.ema) validate(*options.ema);
  if (options.skip_spikes) validate(*options.skip_spikes);
  require(options.log_tensors_every >= 0, "log_tensors_every must be at least 0, not ",
          options.log_tensors_every, ".");
  require(options.log_path.find('\0') == std::string::npos, "log_path has a zero byte.");
  math::rule_named(options.rule);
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
  for (const i64 count :
       {state.steps, state.hopeless_skips, state.spikes_in_a_row, state.ema_steps}) {
    require(count >= 0 && count < math::kLargestCount,
            "A saved count of steps must be between 0 and 2^62, not ", count, ".");
  }
  require(std::ssize(state.recent_norms) <= math::kMostRecentNorms, "There are ",
          state.recent_norms.size(), " saved recent norms, and at most ", math::kMostRecentNorms,
          " are kept.");
  for (const double norm : state.recent_norms) {
    require(norm > 0 && norm < math::kInfinity, "A saved recent norm must be finite and over 0, ",
            "not ", norm, ".");
  }
  if (state.loss_scale_override) {
    math::check_scale("loss_scale_override", *state.loss_scale_override);
  }
}

}  // namespace halfstep
