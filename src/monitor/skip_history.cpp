#include "monitor/skip_history.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/text.h"
#include "monitor/messages.h"

namespace halfstep::monitor {
namespace {

constexpr double kDiverging = 10;  // A multiple of the usual norm.

std::vector<int> ranks_in(const std::vector<NonFinite>& tensors) {
  std::set<int> ranks;
  for (const NonFinite& tensor : tensors) ranks.insert(tensor.rank);
  return {ranks.begin(), ranks.end()};
}

bool any_of_kind(const std::vector<NonFinite>& tensors, i64 NonFinite::* kind) {
  return std::ranges::any_of(tensors, [kind](const NonFinite& t) { return t.*kind > 0; });
}

std::string headline(const Report& report, const math::Control& control) {
  const i64 skips = larger<i64>(control.hopeless_skips, 1);
  const std::string scale = control.adapts ? cat("the loss scale down to ", report.loss_scale)
                            : report.loss_scale == 1
                                ? "no loss scale"
                                : cat("a fixed loss scale of ", report.loss_scale);
  return cat("Skipped ", skips, skips == 1 ? " step" : " steps in a row", " with ", scale, ".");
}

std::string weights_text(const Ending& ending) {
  if (!ending.bad_weights) return "were not looked at";
  if (ending.bad_weights->empty()) return "that it steps are all finite";
  const auto describe = [&](const NonFinite& weight) {
    return cat("'", printable(weight.name), ending.ranks > 1 ? cat("' on rank ", weight.rank) : "'",
               weight.nans > 0 ? " (NaN)" : " (inf)");
  };
  return cat("are already bad: ", list_of(*ending.bad_weights, describe));
}

}  // namespace

void SkipHistory::follow(const Report& report) {
  if (report.reason == SkipReason::non_finite) {
    if (!first_) first_ = report;
    return;
  }
  if (report.grad_norm == 0) return;  // Ignore an empty step, as the skip count does.
  first_.reset();
  finite_step_ = report.step;
  finite_norm_ = report.grad_norm;
  usual_norm_ =
      usual_norm_ == 0 ? finite_norm_ : usual_norm_ * std::pow(finite_norm_ / usual_norm_, 0.02);
}

std::string SkipHistory::likely_cause(const Report& report, const Ending& ending) const {
  const auto& faults = report.non_finite;
  if (ending.bad_weights && !ending.bad_weights->empty()) {
    return "the weights themselves, which no loss scale can cure. A step with a NaN or inf is "
           "never applied, so look at how they were made, loaded or edited, and resume from a "
           "checkpoint.";
  }
  if (faults.empty()) return "the caller's loss scaler keeps finding an overflow. Ask it where.";
  if (finite_norm_ > kDiverging * usual_norm_) {
    return cat("divergence: the norm had grown from about ", roughly(usual_norm_), " to ",
               roughly(finite_norm_), ". Resume from before that with a lower lr, max_grad_norm ",
               "or skip_spikes.");
  }
  std::string cause;
  if (!ending.control.adapts && report.loss_scale > 1) {
    if (any_of_kind(faults, &NonFinite::infs))
      return "overflow. Use a dynamic or lower loss scale.";
    cause = "overflow (use a dynamic or lower loss scale), or ";
  }
  const std::vector<int> ranks = ranks_in(faults);
  if (!any_of_kind(faults, &NonFinite::nans) && !any_of_kind(faults, &NonFinite::infs)) {
    cause += "gradients that are finite but huge. Set max_grad_norm, and check the loss's size.";
  } else if (ending.some_finite) {
    cause +=
        cat("one operation or its input, since other gradients are finite. A fault spreads to ",
            "earlier layers, so look at or just after the last tensor with one, '",
            printable(faults.back().name), "'. torch.autograd.detect_anomaly names the operation.");
  } else {
    cause +=
        "a NaN or inf in the data, the forward pass or the loss, which reaches every gradient.";
  }
  if (std::ssize(ranks) < ending.ranks) {
    cause += cat(" Only ", ranks_text(ranks), " of ", ending.ranks, " had any: look at the data ",
                 "and the hardware there.");
  }
  return cause;
}

std::string SkipHistory::tell(const Report& report, const Ending& ending) const {
  const Report& first = first_ ? *first_ : report;
  const bool with_rank = ending.ranks > 1;
  // The count of skips is saved, and so may reach back further than this process has seen.
  const i64 since = smaller(first.step, report.step - ending.control.hopeless_skips + 1);
  std::string text = cat(headline(report, ending.control), " Step ", report.step, " had ",
                         faults_text(report.non_finite, with_rank), ".");
  text += cat("\n- No step has been finite since step ", since, ".");
  if (finite_step_ > 0) {
    text += cat(" Step ", finite_step_, " had a norm of ", roughly(finite_norm_), ".");
  }
  if (first.step != report.step) {
    text += cat("\n- Step ", first.step, " had ", faults_text(first.non_finite, with_rank), ".");
  }
  if (first.loss_scale != report.loss_scale) {
    text += cat("\n- The loss scale went from ", first.loss_scale, " to ", report.loss_scale,
                ", which did not help.");
  }
  return cat(text, "\n- The weights ", weights_text(ending),
             ".\n- Likely cause: ", likely_cause(report, ending));
}

}  // namespace halfstep::monitor
