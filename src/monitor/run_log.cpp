#include "monitor/run_log.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "comm/collectives.h"
#include "core/paths.h"
#include "core/text.h"
#include "monitor/messages.h"

namespace halfstep {
namespace {

void check_values(const std::vector<LogValue>& values, Device device) {
  std::set<std::string_view> names{"type", "step"};
  for (const auto& [name, value] : values) {
    require(names.insert(name).second, "The log already has the name '", name,
            "'. Choose another.");
    const auto* tensor = std::get_if<TensorView>(&value);
    if (tensor == nullptr) continue;
    const bool near = tensor->device == device || tensor->device.type == DeviceType::cpu;
    require(flaw_of(*tensor).empty() && tensor->elements() == 1 && near, "The logged value '", name,
            "' must be one floating element on ", device, ", not ", describe(*tensor), ".");
  }
}

std::function<double()> read_later(const LogValue& given, DeviceContext& device) {
  const auto* tensor = std::get_if<TensorView>(&given.value);
  if (tensor == nullptr) return [number = std::get<double>(given.value)] { return number; };
  const std::size_t size = size_of(tensor->dtype);
  Later bytes;
  if (tensor->device.type == DeviceType::cpu) {
    bytes = at_hand(tensor->data, size);
  } else {
    bytes = device.ops().download_later(tensor->data, size);
  }
  return [bytes = std::move(bytes), dtype = tensor->dtype] {
    double number = 0;
    math::with_element(dtype, [&]<class T>(T element) {
      std::memcpy(&element, bytes().data(), sizeof element);
      number = math::Lanes<double>::load(&element);
    });
    return number;
  };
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
  gather_ =
      parallel.alone() ? nullptr : std::make_shared<StatsGather>(parallel, parameters_, writer);
  raise_on_all_ranks(parallel.group(), [&] { open(); });
}

void RunLog::open() {
  if (writes() && !file_) file_.emplace(path_);
}

RunLog::Lines RunLog::collect_tensors(const ParallelContext& parallel, const void* tensor_stats,
                                      DeviceContext& device) {
  const auto gather = gather_ ? gather_ : std::make_shared<StatsGather>(parallel, parameters_, 0);
  const Later collected = gather->collect(parallel.group(), tensor_stats, device);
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

RunLog::Lines RunLog::collect_values(const std::vector<LogValue>& values,
                                     DeviceContext& device) const {
  check_values(values, parameters_.device());
  if (!writes() || values.empty()) return {};
  std::vector<std::pair<std::string, std::function<double()>>> coming;
  coming.reserve(values.size());
  for (const LogValue& value : values) coming.emplace_back(value.name, read_later(value, device));
  return [coming](const math::Decision& decision) {
    std::vector<std::pair<std::string, double>> numbers;
    numbers.reserve(coming.size());
    for (const auto& [name, read] : coming) numbers.emplace_back(name, read());
    return monitor::values_line(decision.control.steps, numbers);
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
