// Counts what the program takes from the heap.
#pragma once

#include <cstddef>

namespace halfstep::test {

/// On all threads so far. Freeing does not lower it.
std::size_t bytes_allocated();

}  // namespace halfstep::test
