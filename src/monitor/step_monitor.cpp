// Follows steps from launch to report. A GPU's results arrive late. They are announced a fixed
// number of steps later, whenever they were read, so that all ranks raise on the same step.
#include <algorithm>
#include <deque>
#include <utility>

#include "monitor/gradient_monitor.h"
#include "monitor/messages.h"
#include "monitor/reporting.h"
#include "monitor/run_log.h"
#include "monitor/skip_history.h"
#include "step/monitor.h"

namespace halfstep {
namespace {

struct PendingStep {
  StepNotes notes;
  std::vector<RunLog::Lines> lines{};  // Log lines that follow the step's own line.
  Report report{};
  math::Decision decision{};
  std::vector<NonFinite> in_shards{};  // The faults in this rank's shards, whoever sent them.
  GradientMonitor::Findings findings{};
  bool fetched = false;
  bool logged = false;
  bool excused = false;  // An earlier step has already raised this error.
};

class StepMonitor final : public Monitor {
 public:
  StepMonitor(const Options& options, const Parameters& parameters, const ParallelContext& parallel,
              DeviceContext& device)
      : options_(options),
        parameters_(parameters),
        parallel_(parallel),
        device_(device),
        log_(options, parameters) {}

  math::StatsDepth stats_depth(bool scaled) override {
    log_.count_call();
    const bool wanted = gradients_.wants_stats(parameters_, options_, scaled);
    if (log_.tensors_due()) return math::StatsDepth::weights;
    return wanted ? math::StatsDepth::gradients : math::StatsDepth::none;
  }

  void collect_stats(bool exist) override {
    const void* stats = exist ? device_.backend().tensor_stats() : nullptr;
    tensors_line_ = log_.collect_tensors(parallel_, stats, device_);
  }

  void record(StepNotes notes) override {
    const bool bound = !notes.failure;
    pending_.push_back({std::move(notes)});
    if (tensors_line_) pending_.back().lines.push_back(std::exchange(tensors_line_, {}));
    // A step that the caller updates has waited for its decision anyway.
    const int own = device_.backend().lag();
    const int lag = parameters_.all_fused() ? parallel_.lag(device_.backend()) : 0;
    if (own < lag) fetch_all();  // This back end does not keep its records as long as the others.
    while (std::ssize(pending_) > lag) announce_oldest(bound);
  }

  void fetch_all() override {
    for (std::size_t i = 0; i < pending_.size(); ++i) fetch(i);
  }

  void follow_parameters(bool ranks_changed) override {
    gradients_.forget();
    if (ranks_changed) log_.join(parallel_);
  }

  void restart(i64 step) override {
    flush_log();
    log_.restart(step);
    gradients_.forget();
    skips_ = {};
  }

  std::optional<Report> report(const LossScaling::Viewer& show_scale) override {
    fetch_all();
    // Graph replays bypass the host, so this is the only chance to learn their results.
    const StepRecord* record = device_.backend().replayed_record();
    if (record == nullptr) return latest_;
    const bool refused = record->decision.verdict == math::Verdict::refused;
    if (refused || record->decision.control.steps != (latest_ ? latest_->step : 0)) {
      // Announcing an ordinary step is collective, and one rank may read its report alone.
      while (parallel_.alone() && !pending_.empty()) announce_oldest(true);
      PendingStep step{{.show_scale = show_scale}};
      take(*record, step);
      Alone alone;
      flush_log();
      tell(step, alone, parallel_.alone());  // A graph's weights stay where they are.
    }
    return latest_;
  }

  void open_log() override { log_.open(); }

  void log(const std::vector<LogValue>& values) override {
    if (auto line = log_.collect_values(values, device_)) add_lines(std::move(line));
  }

  void log_replicas(const std::vector<Mismatch>& mismatches) override {
    fetch_all();
    if (latest_) latest_->mismatches = mismatches;
    if (!pending_.empty()) pending_.back().report.mismatches = mismatches;
    if (!mismatches.empty()) {
      warn(monitor::mismatches_text(latest_ ? latest_->step : log_.step(), mismatches));
    }
    add_lines([mismatches](const math::Decision& decision) {
      return monitor::replicas_line(decision.control.steps, mismatches);
    });
  }

  void log_stragglers(const StragglerReport& report) override {
    if (!log_.writes()) return;
    add_lines([report](const math::Decision& decision) {
      return monitor::stragglers_line(decision.control.steps, report);
    });
  }

  void flush_log() override {
    if (!log_.writes()) return;
    fetch_all();
    for (PendingStep& step : pending_) write(step);
    write_loose(0);
  }

 private:
  void warn(const std::string& text) const {
    if (options_.log) options_.log(LogLevel::warning, text);
  }

  void fetch(std::size_t index) {
    if (pending_[index].fetched) return;
    take(device_.backend().record(static_cast<int>(pending_.size() - 1 - index)), pending_[index]);
  }

  void take(const StepRecord& record, PendingStep& step) {
    const int rank = parallel_.group().rank();
    Report report = make_report(record, parameters_, rank);
    report.timings.prepare = step.notes.prepare_seconds;
    report.timings.update += step.notes.update_seconds;
    report.threads = step.notes.threads;
    if (report.reason == SkipReason::non_finite && !step.notes.sent_faults.empty()) {
      step.in_shards = std::move(report.non_finite);
      report.non_finite = by_sender(record.faults, step.notes.sent_faults, parameters_, rank);
    }
    step.findings = gradients_.read(record, parameters_, parallel_);
    report.grown = most_grown(step.findings.parts);
    step.report = std::move(report);
    step.decision = record.decision;
    step.fetched = true;
    if (step.decision.verdict == math::Verdict::refused) return;
    latest_ = step.report;
    step.notes.show_scale(step.decision.control);
  }

  /// `bound` means that the parameters' views were set for the current call, and so are valid.
  void announce_oldest(bool bound) {
    fetch(0);
    PendingStep step = std::move(pending_.front());
    pending_.erase(pending_.begin());
    if (step.excused) {
      step.decision.give_up = false;
      step.decision.refusal = math::Refusal::none;
    }
    // The caller learns of this error only now, so later pending steps must not raise it again.
    if (step.decision.give_up || step.decision.refusal != math::Refusal::none) {
      for (PendingStep& later : pending_) later.excused = true;
    }
    Communicator& group = parallel_.group();
    if (step.decision.refusal == math::Refusal::failed) agree(group, step.notes.failure);
    if (step.report.skipped && group.size() > 1) {
      name_other_ranks(step, group);
      if (latest_ && latest_->step == step.report.step) latest_ = step.report;
    }
    tell(step, group, bound);
  }

  static void name_other_ranks(PendingStep& step, Communicator& group) {
    Report& report = step.report;
    if (report.reason == SkipReason::spike) {
      report.grown = most_grown(step.findings.parts, group);
      return;
    }
    add_other_ranks(report.non_finite, group);
    if (!report.non_finite.empty()) return;
    // Every gradient was finite, and a sum was not.
    report.non_finite = step.in_shards;
    add_other_ranks(report.non_finite, group);
  }

  /// Logs a step, and throws its error if any. `group` holds the ranks that make this call.
  void tell(PendingStep& step, Communicator& group, bool bound) {
    const Communicator& all = parallel_.group();
    write(step);
    announce(step.report, step.decision, options_, all.size() > 1);
    if (step.decision.verdict == math::Verdict::refused) return;
    if (!step.findings.warning.empty()) warn(step.findings.warning);
    skips_.follow(step.report);
    if (!step.decision.give_up) return;

    const auto& faults = step.report.non_finite;
    const auto has_gradient = [](const Entry& e) { return e.stepped() && e.weight.elements() > 0; };
    // Only a rank's own list is never cut.
    const bool some_finite = std::ranges::count(faults, all.rank(), &NonFinite::rank) <
                             std::ranges::count_if(parameters_.entries(), has_gradient);
    const auto told = gather_values(group, bound ? static_cast<int>(some_finite) : -1);
    monitor::Ending ending{step.decision.control, all.size(), some_finite};
    if (group.size() > 1 && !faults.empty()) ending.some_finite = told[faults.back().rank] > 0;
    if (std::ranges::min(told) >= 0) {
      ending.bad_weights = find_bad_weights(parameters_, device_, all.rank());
      add_other_ranks(*ending.bad_weights, group);
    }
    const std::string text = skips_.tell(step.report, ending);
    log_.write(monitor::text_line("error", step.report.step, text));
    throw NonFiniteError(text);
  }

  void write(PendingStep& step) {
    if (std::exchange(step.logged, true)) return;
    write_loose(0);
    if (step.decision.verdict != math::Verdict::refused) log_.write_step(step.report);
    for (const auto& lines : step.lines) log_.write(lines(step.decision));
    const std::string& warning = step.findings.warning;
    if (!warning.empty()) log_.write(monitor::text_line("warning", step.report.step, warning));
  }

  /// Queues lines to follow the last step's in the log.
  void add_lines(RunLog::Lines lines) {
    if (!pending_.empty() && !pending_.back().logged) {
      pending_.back().lines.push_back(std::move(lines));
      return;
    }
    // GPU values arrive late. Without steps, as under graph replay, later lines flush them out.
    constexpr std::size_t kMostLoose = 16;
    loose_.emplace_back(std::move(lines), log_.step());
    write_loose(device_.backend().lag() > 0 ? kMostLoose : 0);
  }

  void write_loose(std::size_t keep) {
    while (loose_.size() > keep) {
      const auto [lines, step] = std::move(loose_.front());
      loose_.pop_front();
      math::Decision last{};
      last.control.steps = step;
      log_.write(lines(last));
    }
  }

  const Options& options_;
  const Parameters& parameters_;
  const ParallelContext& parallel_;
  DeviceContext& device_;
  GradientMonitor gradients_;
  RunLog log_;
  monitor::SkipHistory skips_;
  RunLog::Lines tensors_line_;                       // The next recorded step's tensor stats line.
  std::vector<PendingStep> pending_;                 // The unannounced steps, oldest first.
  std::deque<std::pair<RunLog::Lines, i64>> loose_;  // Lines whose step is written already.
  std::optional<Report> latest_;
};

}  // namespace

std::unique_ptr<Monitor> make_monitor(const Options& options, const Parameters& parameters,
                                      const ParallelContext& parallel, DeviceContext& device) {
  return std::make_unique<StepMonitor>(options, parameters, parallel, device);
}

}  // namespace halfstep
