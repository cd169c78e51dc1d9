// A run in a few lines, as JSON, and as a page.
#pragma once

#include "../commands.h"
#include "run.h"

namespace halfstep::cli::report {

struct KindNames {
  const char* key;  ///< The name of the kind in JSON and in CSS.
  const char* label;
  const char* sign;  ///< The marker in a chart.
};

KindNames names_of(Kind kind);

/// All events of one kind, in a sentence and a few details. The texts are not yet escaped.
struct Finding {
  Kind kind;
  std::string headline;
  std::vector<std::string> details;
};

/// The findings, with the most severe first.
std::vector<Finding> findings_in(const Run& run, std::size_t most_details);
/// Sentences on the lines that were not read.
std::vector<std::string> omissions_in(const Run& run);
/// The run in one line: "adamw, 4 ranks, steps 1 to 2,000".
std::string outline_of(const Run& run);
/// The sum of the phases' means.
double seconds_per_step(const Run& run);
Result summary_of(const Run& run);
/// One HTML page, with no script and nothing to fetch.
std::string page_of(const Run& run, std::string_view title);

}  // namespace halfstep::cli::report
