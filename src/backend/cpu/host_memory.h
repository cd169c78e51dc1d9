#pragma once

#include <cstddef>
#include <memory>

#include "backend/backend.h"

namespace halfstep::cpu {

/// Zeroed memory, in huge pages where the system grants them. Throws std::bad_alloc.
std::shared_ptr<void> allocate_host(std::size_t bytes, Paging paging, int threads);

}  // namespace halfstep::cpu
