#include "shared_memory.h"

#include <link.h>

#include <algorithm>
#include <cstring>

#include "regions.h"
#include "sanitizer.h"

namespace emulator {
namespace {

thread_local std::byte anchor;

int find_storage(dl_phdr_info* module, std::size_t, void* found) {
  auto* start = static_cast<std::byte*>(module->dlpi_tls_data);
  for (const auto& header : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
    if (header.p_type != PT_TLS || start == nullptr) continue;
    if (start <= &anchor && &anchor < start + header.p_memsz) {
      *static_cast<std::span<std::byte>*>(found) = {start, header.p_memsz};
      return 1;
    }
  }
  return 0;
}

// Clang links the sanitizer into the program, thread-local variables and all.
#if defined(__clang__) && defined(EMULATOR_ASAN)
constexpr bool kMaySpoil = false;
#else
constexpr bool kMaySpoil = true;
#endif

}  // namespace

SharedMemory::SharedMemory() {
  if (kMaySpoil) dl_iterate_phdr(find_storage, &storage_);
  saved_.assign(storage_.begin(), storage_.end());
}

SharedMemory::~SharedMemory() { std::ranges::copy(saved_, storage_.begin()); }

void SharedMemory::start_block() {
  if (!storage_.empty()) fill_with_garbage(storage_.data(), storage_.size());
  pass_barrier();
}

void SharedMemory::check(const Atomic& atomic) const {
  if (std::memcmp(&storage_[atomic.offset], &expected_[atomic.offset], sizeof(long long)) != 0) {
    fault("no barrier parts an atomic from a plain store to the same shared word", atomic.site);
  }
}

void SharedMemory::store_atomically(unsigned long long* address, unsigned long long value,
                                    const Site& site) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(storage_.data());
  if (offset < storage_.size()) {
    check(atomics_.emplace_back(Atomic{offset, site}));
    std::memcpy(&expected_[offset], &value, sizeof value);
  }
  *address = value;
}

void SharedMemory::pass_barrier() {
  for (const Atomic& atomic : atomics_) check(atomic);
  atomics_.clear();
  expected_.assign(storage_.begin(), storage_.end());
}

}  // namespace emulator
