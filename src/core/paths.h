// Paths as users write them.
#pragma once

#include <string>

namespace halfstep {

/// With a leading `~` or `~user` replaced by that home folder, as a shell does. Throws
/// ArgumentError for a URL, which the system would take for a folder named after its scheme.
std::string local_path(const std::string& path);

}  // namespace halfstep
