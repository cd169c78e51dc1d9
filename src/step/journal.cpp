#include "step/journal.h"

#include <utility>

#include "step/reporting.h"

namespace halfstep {

void Journal::add_step(const Context& context, Notes notes) {
  Step& step = unannounced_.emplace_back();
  step.notes = std::move(notes);
  step.scale_writes = context.scaling.writes();
  // A back end with less lag than the others' does not keep its records as long.
  if (context.backend.lag() < context.lag) fetch_all(context);
  while (std::ssize(unannounced_) > context.lag) announce_oldest(context);
}

void Journal::take(const Context& context, const StepRecord& record, Step& step) {
  Report report = make_report(record, context.parameters, context.group.rank());
  report.timings.prepare = step.notes.prepare_seconds;
  report.timings.update += step.notes.update_seconds;
  report.threads = step.notes.threads;
  if (report.skipped && !step.notes.sent.empty()) {
    const auto faults = by_sender(record.faults, step.notes.sent, context.parameters);
    step.in_shards = std::exchange(report.non_finite,
                                   name_faults(faults, context.parameters, context.group.rank()));
  }
  step.report = std::move(report);
  step.decision = record.decision;
  step.fetched = true;
  if (step.decision.verdict == math::Verdict::refused) return;
  latest_ = step.report;
  if (step.scale_writes == context.scaling.writes()) context.scaling.show(step.decision.control);
}

void Journal::fetch(const Context& context, std::size_t index) {
  if (unannounced_[index].fetched) return;
  const auto age = static_cast<int>(unannounced_.size() - 1 - index);
  take(context, context.backend.record(age), unannounced_[index]);
}

void Journal::fetch_all(const Context& context) {
  for (std::size_t i = 0; i < unannounced_.size(); ++i) fetch(context, i);
}

void Journal::announce_oldest(const Context& context) {
  fetch(context, 0);
  Step step = std::move(unannounced_.front());
  unannounced_.erase(unannounced_.begin());
  if (step.excused) {
    step.decision.give_up = false;
    step.decision.refusal = math::Refusal::none;
  }
  // The caller is about to hear of it, and could not have kept the later steps from going alike.
  if (step.decision.give_up || step.decision.refusal != math::Refusal::none) {
    for (Step& later : unannounced_) later.excused = true;
  }
  Communicator& group = context.group;
  if (step.decision.refusal == math::Refusal::failed) agree(group, step.notes.failure);
  if (step.report.skipped && group.size() > 1) {
    add_other_ranks(step.report, group);
    if (step.report.non_finite.empty()) {
      // Every gradient was finite, and a sum was not.
      step.report.non_finite = step.in_shards;
      add_other_ranks(step.report, group);
    }
    if (latest_ && latest_->step == step.report.step) latest_ = step.report;
  }
  announce(step.report, step.decision, context.options, group.size() > 1);
}

std::optional<Report> Journal::latest(const Context& context) {
  fetch_all(context);
  // Replays pass the host by, so this is the only moment to hear of them.
  const StepRecord* record = context.backend.replayed_record();
  if (record == nullptr) return latest_;
  const bool refused = record->decision.verdict == math::Verdict::refused;
  if (refused || record->decision.control.steps != (latest_ ? latest_->step : 0)) {
    // Announcing an ordinary step is collective, and one rank may read its report alone.
    while (context.group.size() == 1 && !unannounced_.empty()) announce_oldest(context);
    Step step;
    step.scale_writes = context.scaling.writes();
    take(context, *record, step);
    announce(step.report, step.decision, context.options, context.group.size() > 1);
  }
  return latest_;
}

}  // namespace halfstep
