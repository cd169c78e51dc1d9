// Paths as users write them.
#pragma once

#include <string>

namespace halfstep {

/// Expands a leading `~` or `~user` to that home folder, as a shell does. Throws ArgumentError for
/// a URL, which the system would take for a folder named after its scheme.
std::string local_path(const std::string& path);

}  // namespace halfstep
