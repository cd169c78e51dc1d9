// A run as one HTML page, with no script and nothing to fetch.
#pragma once

#include "run.h"

namespace halfstep::cli::report {

std::string page_of(const Run& run, std::string_view title);

}  // namespace halfstep::cli::report
