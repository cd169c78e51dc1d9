// The statistics of tensors, reduced to a bounded grid of layers and steps.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>

#include "timeline.h"

namespace halfstep::cli::report {

struct Value;

inline constexpr std::array kStatistics{"grad_norm", "update_ratio", "zero_share", "weight_norm"};
inline constexpr std::size_t kMostRowsShown = 40;

/// The largest value of some tensors at some steps. NaN counts as infinity.
struct Peak {
  [[nodiscard]] bool empty() const { return value < 0; }

  double value = -1;
};

class Layers {
 public:
  struct Record : Peak {
    std::int64_t step = 0;
    std::string tensor;
  };

  struct Row {
    std::string name;
    std::array<Record, kStatistics.size()> records;
  };

  struct Column {
    void merge(const Column& other);

    /// The cells, indexed by row. Rows that appeared after this column are missing at the end.
    std::vector<std::array<Peak, kStatistics.size()>> cells;
  };

  /// Adds a "tensors" line.
  void add(std::int64_t step, const Value& line);

  std::vector<Row> rows;
  Timeline<Column, 100> columns;

 private:
  std::size_t row_of(std::string_view tensor);

  std::string_view (*group_of_)(std::string_view) = nullptr;
  std::map<std::string, std::size_t, std::less<>> index_;
};

}  // namespace halfstep::cli::report
