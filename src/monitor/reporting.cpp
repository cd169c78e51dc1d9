#include "monitor/reporting.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "comm/collectives.h"
#include "comm/wire.h"
#include "core/text.h"
#include "monitor/messages.h"
#include "step/loss_scaling.h"

namespace halfstep {
namespace {

/// Lists the parameters that have non-finite gradients, by name.
std::vector<NonFinite> name_faults(std::span<const math::Faults> faults,
                                   const Parameters& parameters, int rank) {
  std::vector<NonFinite> named;
  for (std::size_t i = 0; i < faults.size(); ++i) {
    const auto [nans, infs, too_large] = faults[i];
    if (nans + infs + too_large == 0) continue;
    named.push_back({parameters.at(i).name, rank, static_cast<i64>(nans), static_cast<i64>(infs),
                     static_cast<i64>(too_large)});
  }
  return named;
}

std::string bytes_of(const Growth& part) {
  Writer writer;
  writer.text(part.name);
  writer.number(bit_cast<i64>(part.norm));
  writer.number(bit_cast<i64>(part.usual.value_or(-1)));
  return writer.bytes();
}

std::vector<Growth> parts_in(const std::vector<std::string>& messages) {
  std::vector<Growth> parts;
  for (const std::string& message : messages) {
    for (Reader reader(message); !reader.done();) {
      parts.push_back({std::string(reader.text()), bit_cast<double>(reader.number())});
      if (const auto usual = bit_cast<double>(reader.number()); usual >= 0)
        parts.back().usual = usual;
    }
  }
  return parts;
}

}  // namespace

Report make_report(const StepRecord& record, const Parameters& parameters, int rank) {
  const math::Decision& decision = record.decision;
  Report report;
  report.step = decision.control.steps;
  if (decision.verdict == math::Verdict::non_finite) report.reason = SkipReason::non_finite;
  if (decision.verdict == math::Verdict::spike) report.reason = SkipReason::spike;
  report.skipped = report.reason != SkipReason::none;
  if (decision.spike_limit != math::kInfinity) report.spike_limit = decision.spike_limit;
  report.grad_norm = decision.norm;
  report.loss_scale = decision.loss_scale;
  report.next_loss_scale = decision.next_loss_scale;
  report.timings = record.timings;
  for (std::size_t g = 0; g < record.groups.size(); ++g) {
    const auto& group = record.groups[g];
    report.groups.push_back({parameters.groups()[g].name, group.norm, group.clip_coef});
    report.clip_coef = smaller(report.clip_coef, group.clip_coef);
  }
  report.non_finite = name_faults(record.faults, parameters, rank);
  return report;
}

std::vector<NonFinite> by_sender(std::vector<math::Faults> found,
                                 std::span<const math::Faults> sent, const Parameters& parameters,
                                 int rank) {
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (parameters.at(i).shard) found[i] = {sent[i].nans, sent[i].infs, found[i].too_large};
  }
  return name_faults(found, parameters, rank);
}

void add_other_ranks(std::vector<NonFinite>& tensors, Communicator& group) {
  std::string own;
  // Keep the last tensors, since a fault spreads from its layer to those before it.
  for (auto tensor = tensors.rbegin(); tensor != tensors.rend(); ++tensor) {
    Writer item;
    item.text(tensor->name);
    for (const i64 count : {tensor->nans, tensor->infs, tensor->too_large}) item.number(count);
    if (own.size() + item.bytes().size() <= note_limit(group)) own.insert(0, item.bytes());
  }
  const auto notes = gather_cut(group, own, note_limit(group));
  std::vector<NonFinite> all;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank()) {
      all.insert(all.end(), tensors.begin(), tensors.end());
      continue;
    }
    for (Reader note(notes[rank]); !note.done();) {
      all.push_back({std::string(note.text()), rank, note.number(), note.number(), note.number()});
    }
  }
  tensors = std::move(all);
}

std::vector<Growth> most_grown(const std::vector<Growth>& parts) {
  std::map<std::string_view, Growth> wholes;
  for (const Growth& part : parts) {
    const auto [found, fresh] = wholes.emplace(part.name, part);
    if (fresh) continue;
    Growth& whole = found->second;
    whole.norm = std::hypot(whole.norm, part.norm);
    if (part.usual) whole.usual = std::hypot(whole.usual.value_or(0), *part.usual);
  }
  const auto rise = [](const Growth& tensor) { return tensor.norm - tensor.usual.value_or(0); };
  std::vector<Growth> grown;
  for (const auto& [name, whole] : wholes) {
    if (rise(whole) > 0) grown.push_back(whole);
  }
  std::ranges::stable_sort(grown, std::greater{}, rise);
  grown.resize(smaller(grown.size(), monitor::kMostNamed));
  return grown;
}

std::vector<Growth> most_grown(const std::vector<Growth>& parts, Communicator& group) {
  // Each name's parts meet on one rank, so no rank handles all.
  std::vector<std::string> out(group.size());
  for (const Growth& part : parts) out[coordinator_of(part.name, out.size())] += bytes_of(part);
  std::string own;
  for (const Growth& whole : most_grown(parts_in(exchange_texts(group, out))))
    own += bytes_of(whole);
  return most_grown(parts_in(gather_texts(group, own)));
}

void announce(const Report& report, const math::Decision& decision, const Options& options,
              bool with_rank) {
  require(decision.refusal != math::Refusal::bad_lr, "The step after step ", report.step,
          " was not taken: a tensor lr was negative or not finite.");
  require<StepError>(decision.refusal != math::Refusal::stale_graph,
                     "A CUDA graph was replayed after the optimizer's parameters or state had been "
                     "replaced, and took no step. Capture it again.");
  require<StepError>(decision.refusal != math::Refusal::unscaled, kLossWasNotScaled);
  require<StepError>(decision.refusal != math::Refusal::scales_differ, "Ranks 0 and ",
                     decision.refused_by, " differ in their loss scale or grad_multiplier, or ",
                     "in max_grad_norm. Give each the same on all ranks, and load the optimizer's ",
                     "state on all or none.");
  if (options.log && report.skipped) {
    // Overflow is how a dynamic scale finds its level, and no cause for alarm.
    const bool routine = report.reason == SkipReason::non_finite &&
                         decision.control.hopeless_skips == 0 && !decision.give_up;
    options.log(routine ? LogLevel::info : LogLevel::warning,
                monitor::skip_text(report, with_rank));
  }
  if (options.log && report.next_loss_scale != report.loss_scale) {
    options.log(LogLevel::info, cat("Step ", report.step, ": the loss scale goes from ",
                                    report.loss_scale, " to ", report.next_loss_scale, "."));
  }
}

}  // namespace halfstep
