#include "monitor/run_log.h"

#include <algorithm>
#include <utility>

#include "comm/collectives.h"
#include "core/characters.h"
#include "core/paths.h"
#include "monitor/log_lines.h"

namespace halfstep {
namespace {

auto make_gather(const ParallelContext& parallel, const Parameters& parameters, int writer) {
  std::vector<monitor::Listed> own;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    own.push_back({parallel.name_of(parameters, i), parameters.at(i).counted});
  }
  return std::make_shared<monitor::StatsGather>(parallel.group(), writer, own);
}

}  // namespace

RunLog::RunLog(const Options& options, const Parameters& parameters)
    : options_(options),
      parameters_(parameters),
      path_(local_path(options.log_path)),
      every_(writes() ? options.log_tensors_every : 0) {}

void RunLog::join(const ParallelContext& parallel) {
  constexpr i64 kNoPath = -1;
  const auto wishes = gather_values(
      parallel.group(), options_.log_path.empty() ? kNoPath : options_.log_tensors_every);
  const auto found = std::ranges::find_if(wishes, [](i64 every) { return every != kNoPath; });
  if (found == wishes.end()) return;
  const auto writer = static_cast<int>(found - wishes.begin());
  path_ = writer == parallel.group().rank() ? local_path(options_.log_path) : "";
  every_ = *found;
  ranks_ = parallel.group().size();
  calls_ = std::ranges::max(gather_values(parallel.group(), calls_));
  if (!writes()) file_.reset();
  gather_ = parallel.alone() ? nullptr : make_gather(parallel, parameters_, writer);
  raise_on_all_ranks(parallel.group(), [&] { open(); });
}

void RunLog::open() {
  if (writes() && !file_) file_.emplace(path_);
}

RunLog::Lines RunLog::collect_tensors(const ParallelContext& parallel, const void* tensor_stats,
                                      DeviceContext& device) {
  const auto gather = gather_ ? gather_ : make_gather(parallel, parameters_, 0);
  const Later collected =
      gather->collect(parallel.group(), tensor_stats, device.backend().state_device(),
                      [&]() -> DeviceOps& { return device.ops(); });
  if (!collected) return {};
  // The caller of an external rule updates after the step is over.
  return [gather, collected, external = !parameters_.all_fused()](const math::Decision& decision) {
    if (decision.verdict == math::Verdict::refused) return std::string();
    const bool updated = decision.verdict == math::Verdict::update;
    return monitor::tensors_line(decision.control.steps,
                                 {gather->names(), gather->sum(collected()), decision.unscale,
                                  updated, updated && !external});
  };
}

void RunLog::restart(i64 step) {
  step_ = step;
  started_ = false;
}

void RunLog::write_step(const Report& report) {
  stepped_ = true;
  if (writes()) write(std::exchange(early_, {}) + monitor::step_line(report));
  step_ = report.step;
}

void RunLog::write(std::string_view lines) {
  if (!writes() || lines.empty()) return;
  if (!stepped_) {
    early_ += lines;
    return;
  }
  open();
  const monitor::LogFile& file = file_.value();
  std::string failure =
      started_ ? "" : file.append(monitor::start_line(step_, parameters_.rule(), ranks_));
  started_ = failure.empty();
  if (started_) failure = file.append(lines);
  if (!std::exchange(failing_, !failure.empty()) && failing_ && options_.log) {
    options_.log(LogLevel::warning,
                 cat("Cannot write to the log '", printable(path_), "': ", failure,
                     ". Its lines are dropped until that works again."));
  }
}

}  // namespace halfstep
