#include "layers.h"

#include <set>

#include "log_value.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

constexpr std::size_t kMostRowsKept = 2000;
constexpr std::size_t kLongestRowName = 400;

std::string_view itself(std::string_view tensor) { return tensor; }

/// A tensor's module: "blocks.3.mlp.up" for "blocks.3.mlp.up.weight".
std::string_view module_of(std::string_view tensor) { return tensor.substr(0, tensor.rfind('.')); }

/// A tensor's layer: "blocks.3" for "blocks.3.mlp.up.weight".
std::string_view layer_of(std::string_view tensor) {
  for (std::size_t begin = 0; begin < tensor.size();) {
    const std::size_t end = std::min(tensor.find('.', begin), tensor.size());
    if (end > begin && tensor.find_first_not_of("0123456789", begin) >= end)
      return tensor.substr(0, end);
    begin = end + 1;
  }
  return module_of(tensor);
}

/// The finest grouping (by tensor, module or layer) whose rows fit on the page.
auto grouping_for(const std::vector<std::string_view>& tensors) {
  for (const auto group_of : {itself, module_of}) {
    std::set<std::string_view> groups;
    for (const std::string_view tensor : tensors) groups.insert(group_of(tensor));
    if (groups.size() <= kMostRowsShown) return group_of;
  }
  return &layer_of;
}

}  // namespace

void Layers::Column::merge(const Column& other) {
  cells.resize(std::max(cells.size(), other.cells.size()));
  for (std::size_t row = 0; row < other.cells.size(); ++row) {
    for (std::size_t s = 0; s < kStatistics.size(); ++s)
      cells[row][s].value = std::max(cells[row][s].value, other.cells[row][s].value);
  }
}

std::size_t Layers::row_of(std::string_view tensor) {
  const std::string_view group = group_of_(tensor).substr(0, kLongestRowName);
  if (const auto found = index_.find(group); found != index_.end()) return found->second;
  if (rows.size() < kMostRowsKept) {
    index_.emplace(group, rows.size());
    rows.push_back({std::string(group), {}});
  } else if (rows.size() == kMostRowsKept) {
    rows.push_back({"(all others)", {}});
  }
  return rows.size() - 1;
}

void Layers::add(std::int64_t step, const Value& line) {
  std::vector<std::string_view> tensors;
  for (const Value name : line["names"].items()) tensors.push_back(name.text());
  if (tensors.empty()) return;
  if (group_of_ == nullptr) group_of_ = grouping_for(tensors);
  std::vector<std::size_t> places;
  places.reserve(tensors.size());
  for (const std::string_view tensor : tensors) places.push_back(row_of(tensor));
  auto& cells = columns.at(step).cells;
  cells.resize(rows.size());

  for (std::size_t s = 0; s < kStatistics.size(); ++s) {
    const auto list = line.find(kStatistics[s]);
    if (!list) continue;
    std::size_t given = 0;
    for (const Value item : list->items()) {
      const std::size_t i = given++;
      if (i >= tensors.size() || item.is_null()) continue;
      const double value = std::isnan(item.number()) ? HUGE_VAL : std::abs(item.number());
      Peak& cell = cells[places[i]][s];
      cell.value = std::max(cell.value, value);
      Record& record = rows[places[i]].records[s];
      if (value > record.value) record = {{value}, step, clipped(tensors[i])};
    }
    list->expect(given == tensors.size(), "one item for each name");
  }
}

}  // namespace halfstep::cli::report
