#include "step/run_log.h"

#include <algorithm>
#include <utility>

#include "comm/collectives.h"
#include "core/characters.h"
#include "core/paths.h"
#include "health/log_lines.h"
#include "step/options.h"

namespace halfstep {
namespace {

auto make_roster(const Team& team, const Parameters& parameters, int writer) {
  std::vector<health::Listed> own;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    own.push_back({team.name_of(parameters, i), parameters.at(i).counted});
  }
  return std::make_shared<health::Roster>(team.group(), writer, own);
}

}  // namespace

RunLog::RunLog(const Options& options)
    : options_(options),
      path_(local_path(options.log_path)),
      every_(writes() ? options.log_tensors_every : 0) {}

void RunLog::join(const Team& team, const Parameters& parameters) {
  constexpr i64 kNoPath = -1;
  const auto wishes =
      gather_values(team.group(), options_.log_path.empty() ? kNoPath : options_.log_tensors_every);
  const auto found = std::ranges::find_if(wishes, [](i64 every) { return every != kNoPath; });
  if (found == wishes.end()) return;
  const auto writer = static_cast<int>(found - wishes.begin());
  path_ = writer == team.group().rank() ? local_path(options_.log_path) : "";
  every_ = *found;
  ranks_ = team.group().size();
  calls_ = std::ranges::max(gather_values(team.group(), calls_));
  if (!writes()) file_.reset();
  roster_ = team.alone() ? nullptr : make_roster(team, parameters, writer);
  together(team.group(), [&] { open(); });
}

void RunLog::open() {
  if (writes() && !file_) file_.emplace(path_);
}

RunLog::Lines RunLog::collect_tensors(const Team& team, const Parameters& parameters,
                                      const void* surveys, Device device, Workbench& bench) {
  const auto roster = roster_ ? roster_ : make_roster(team, parameters, 0);
  const Later collected =
      roster->collect(team.group(), surveys, device, [&]() -> Tools& { return bench.tools(); });
  if (!collected) return {};
  // The caller of an external rule updates after the step is over.
  return
      [roster, collected, external = is_external(options_.rule)](const math::Decision& decision) {
        if (decision.verdict == math::Verdict::refused) return std::string();
        const bool updated = decision.verdict == math::Verdict::update;
        return health::tensors_line(decision.control.steps,
                                    {roster->names(), roster->sum(collected()), decision.unscale,
                                     updated, updated && !external});
      };
}

void RunLog::restart(i64 step) {
  step_ = step;
  started_ = false;
}

void RunLog::write_step(const Report& report) {
  stepped_ = true;
  if (writes()) write(std::exchange(early_, {}) + health::step_line(report));
  step_ = report.step;
}

void RunLog::write(std::string_view lines) {
  if (!writes() || lines.empty()) return;
  if (!stepped_) {
    early_ += lines;
    return;
  }
  open();
  const health::LogFile& file = file_.value();
  std::string failure =
      started_ ? "" : file.append(health::start_line(step_, options_.rule, ranks_));
  started_ = failure.empty();
  if (started_) failure = file.append(lines);
  if (!std::exchange(failing_, !failure.empty()) && failing_ && options_.log) {
    options_.log(LogLevel::warning,
                 cat("Cannot write to the log '", printable(path_), "': ", failure,
                     ". Its lines are dropped until that works again."));
  }
}

}  // namespace halfstep
