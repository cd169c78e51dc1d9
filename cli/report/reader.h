// Reading a log: its lines, their damage, and which of them a resume superseded.
#pragma once

#include <filesystem>

#include "run.h"

namespace halfstep::cli::report {

/// A callback that takes the bytes read and the total.
using Progress = std::function<void(std::uint64_t, std::uint64_t)>;

/// Reads the log up to its current end. An error names the line.
Run read_log(const std::filesystem::path& log, const Progress& progress);

}  // namespace halfstep::cli::report
