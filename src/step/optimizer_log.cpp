// The public calls that add to the run log.
#include <halfstep/optimizer.h>

#include <cstring>
#include <set>

#include "health/log_lines.h"
#include "step/stepper.h"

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

Later bytes_of(const TensorView& element, Workbench& bench) {
  const std::size_t size = size_of(element.dtype);
  if (element.device.type == DeviceType::cpu) return at_hand(element.data, size);
  return bench.tools().download_later(element.data, size);
}

std::function<double()> read_later(const LogValue& given, Workbench& bench) {
  const auto* tensor = std::get_if<TensorView>(&given.value);
  if (tensor == nullptr) return [number = std::get<double>(given.value)] { return number; };
  return [bytes = bytes_of(*tensor, bench), dtype = tensor->dtype] {
    double number = 0;
    math::with_element(dtype, [&]<class T>(T element) {
      std::memcpy(&element, bytes().data(), sizeof element);
      number = math::Lanes<double>::load(&element);
    });
    return number;
  };
}

}  // namespace

void Optimizer::open_log() { parts_->log.open(); }

void Optimizer::log(const std::vector<LogValue>& values) {
  check_values(values, device());
  if (!parts_->log.writes() || values.empty()) return;
  std::vector<std::pair<std::string, std::function<double()>>> coming;
  coming.reserve(values.size());
  for (const LogValue& value : values)
    coming.emplace_back(value.name, read_later(value, parts_->bench));
  parts_->journal.add_lines(parts_->context(), [coming](const math::Decision& decision) {
    std::vector<std::pair<std::string, double>> numbers;
    numbers.reserve(coming.size());
    for (const auto& [name, read] : coming) numbers.emplace_back(name, read());
    return health::values_line(decision.control.steps, numbers);
  });
}

void Optimizer::log_replicas(const std::vector<Mismatch>& mismatches) {
  parts_->journal.add_mismatches(parts_->context(), mismatches);
}

void Optimizer::log_stragglers(const StragglerReport& report) {
  if (!parts_->log.writes()) return;
  parts_->journal.add_lines(parts_->context(), [report](const math::Decision& decision) {
    return health::stragglers_line(decision.control.steps, report);
  });
}

void Optimizer::flush_log() { parts_->journal.flush_log(parts_->context()); }

}  // namespace halfstep
