#include "monitor/logged_values.h"

#include <cstring>
#include <set>

#include "monitor/log_lines.h"

namespace halfstep {
namespace {

Later bytes_of(const TensorView& element, DeviceContext& device) {
  const std::size_t size = size_of(element.dtype);
  if (element.device.type == DeviceType::cpu) return at_hand(element.data, size);
  return device.ops().download_later(element.data, size);
}

std::function<double()> read_later(const LogValue& given, DeviceContext& device) {
  const auto* tensor = std::get_if<TensorView>(&given.value);
  if (tensor == nullptr) return [number = std::get<double>(given.value)] { return number; };
  return [bytes = bytes_of(*tensor, device), dtype = tensor->dtype] {
    double number = 0;
    math::with_element(dtype, [&]<class T>(T element) {
      std::memcpy(&element, bytes().data(), sizeof element);
      number = math::Lanes<double>::load(&element);
    });
    return number;
  };
}

}  // namespace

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

RunLog::Lines values_line_later(const std::vector<LogValue>& values, DeviceContext& device) {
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

}  // namespace halfstep
