#include "step/journal.h"

#include <algorithm>
#include <utility>

#include "health/growth.h"
#include "health/log_lines.h"
#include "health/words.h"
#include "step/reporting.h"

namespace halfstep {

void Journal::add_step(const Context& context, Notes notes) {
  const bool bound = !notes.failure;
  Step& step = unannounced_.emplace_back();
  step.notes = std::move(notes);
  step.scale_writes = context.scaling.writes();
  // A back end with less lag than the others' does not keep its records as long.
  if (context.backend.lag() < context.lag) fetch_all(context);
  while (std::ssize(unannounced_) > context.lag) announce_oldest(context, bound);
}

void Journal::take(const Context& context, const StepRecord& record, Step& step) {
  Report report = make_report(record, context.parameters, context.team.group().rank());
  report.timings.prepare = step.notes.prepare_seconds;
  report.timings.update += step.notes.update_seconds;
  report.threads = step.notes.threads;
  if (report.reason == SkipReason::non_finite && !step.notes.sent.empty()) {
    const auto faults = by_sender(record.faults, step.notes.sent, context.parameters);
    step.in_shards = std::exchange(
        report.non_finite, name_faults(faults, context.parameters, context.team.group().rank()));
  }
  step.findings = context.watch.read(record, context.parameters, context.team);
  report.grown = health::most_grown(step.findings.parts);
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

void Journal::name_other_ranks(Step& step, Communicator& group) {
  Report& report = step.report;
  if (report.reason == SkipReason::spike) {
    report.grown = health::most_grown(step.findings.parts, group);
    return;
  }
  add_other_ranks(report.non_finite, group);
  if (!report.non_finite.empty()) return;
  // Every gradient was finite, and a sum was not.
  report.non_finite = step.in_shards;
  add_other_ranks(report.non_finite, group);
}

void Journal::write(const Context& context, Step& step) {
  if (std::exchange(step.logged, true)) return;
  RunLog& log = context.log;
  write_loose(log, 0);
  if (step.decision.verdict != math::Verdict::refused) log.write_step(step.report);
  for (const auto& lines : step.notes.lines) log.write(lines(step.decision));
  const std::string& warning = step.findings.warning;
  if (!warning.empty()) log.write(health::text_line("warning", step.report.step, warning));
}

void Journal::tell(const Context& context, Step& step, Communicator& group, bool bound) {
  const Communicator& all = context.team.group();
  write(context, step);
  announce(step.report, step.decision, context.options, all.size() > 1);
  if (step.decision.verdict == math::Verdict::refused) return;
  if (!step.findings.warning.empty() && context.options.log) {
    context.options.log(LogLevel::warning, step.findings.warning);
  }
  story_.follow(step.report);
  if (!step.decision.give_up) return;

  const auto& faults = step.report.non_finite;
  // Only a rank's own list is never cut.
  const bool some_finite =
      std::ranges::count(faults, all.rank(), &NonFinite::rank) <
      std::ranges::count_if(
          context.parameters.entries(),
          [](const Entry& e) { return e.stepped() && e.weight.elements() > 0; });
  const auto told = gather_values(group, bound ? static_cast<int>(some_finite) : -1);
  health::Ending ending{step.decision.control, all.size(), some_finite};
  if (group.size() > 1 && !faults.empty()) ending.some_finite = told[faults.back().rank] > 0;
  if (std::ranges::min(told) >= 0) {
    ending.bad_weights = find_bad_weights(context.parameters, context.bench, all.rank());
    add_other_ranks(*ending.bad_weights, group);
  }
  const std::string story = story_.tell(step.report, ending);
  context.log.write(health::text_line("error", step.report.step, story));
  throw NonFiniteError(story);
}

void Journal::announce_oldest(const Context& context, bool bound) {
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
  Communicator& group = context.team.group();
  if (step.decision.refusal == math::Refusal::failed) agree(group, step.notes.failure);
  if (step.report.skipped && group.size() > 1) {
    name_other_ranks(step, group);
    if (latest_ && latest_->step == step.report.step) latest_ = step.report;
  }
  tell(context, step, group, bound);
}

std::optional<Report> Journal::latest(const Context& context) {
  fetch_all(context);
  // Replays pass the host by, so this is the only moment to hear of them.
  const StepRecord* record = context.backend.replayed_record();
  if (record == nullptr) return latest_;
  const bool refused = record->decision.verdict == math::Verdict::refused;
  if (refused || record->decision.control.steps != (latest_ ? latest_->step : 0)) {
    // Announcing an ordinary step is collective, and one rank may read its report alone.
    while (context.team.group().size() == 1 && !unannounced_.empty())
      announce_oldest(context, true);
    Step step;
    step.scale_writes = context.scaling.writes();
    take(context, *record, step);
    Alone alone;
    flush_log(context);
    tell(context, step, alone, context.team.alone());  // A graph's weights stay where they are.
  }
  return latest_;
}

void Journal::add_lines(const Context& context, RunLog::Lines lines) {
  if (!unannounced_.empty() && !unannounced_.back().logged) {
    unannounced_.back().notes.lines.push_back(std::move(lines));
    return;
  }
  // A GPU's values are not there yet. Where no step comes by, as in a graph, later lines push them.
  constexpr std::size_t kMostLoose = 16;
  loose_.emplace_back(std::move(lines), context.log.step());
  write_loose(context.log, context.backend.lag() > 0 ? kMostLoose : 0);
}

void Journal::write_loose(RunLog& log, std::size_t keep) {
  while (loose_.size() > keep) {
    const auto [lines, step] = std::move(loose_.front());
    loose_.pop_front();
    math::Decision last{};
    last.control.steps = step;
    log.write(lines(last));
  }
}

void Journal::add_mismatches(const Context& context, const std::vector<Mismatch>& mismatches) {
  fetch_all(context);
  if (latest_) latest_->mismatches = mismatches;
  if (!unannounced_.empty()) unannounced_.back().report.mismatches = mismatches;
  if (!mismatches.empty() && context.options.log) {
    const i64 step = latest_ ? latest_->step : context.log.step();
    context.options.log(LogLevel::warning, health::mismatches_text(step, mismatches));
  }
  add_lines(context, [mismatches](const math::Decision& decision) {
    return health::replicas_line(decision.control.steps, mismatches);
  });
}

void Journal::flush_log(const Context& context) {
  if (!context.log.writes()) return;
  fetch_all(context);
  for (Step& step : unannounced_) write(context, step);
  write_loose(context.log, 0);
}

void Journal::restart(const Context& context, i64 step) {
  flush_log(context);
  context.log.restart(step);
  story_ = {};
}

}  // namespace halfstep
