#include "regions.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <vector>

#include "call.h"
#include "sanitizer.h"
#include "streams.h"

namespace emulator {
namespace {

constexpr int kPinned = -1, kRegistered = -2;
constexpr std::size_t kAlignment = 256;
/// Larger regions get no garbage, so that their pages cost nothing until they are used.
constexpr std::size_t kHuge = std::size_t{64} << 20;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr char kCanary = 0x5C;
constexpr int kMapFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

const std::size_t page = sysconf(_SC_PAGESIZE);

/// The data ends less than 256 bytes before an inaccessible page. Canaries fill the rest.
struct Region {
  char* data;
  std::size_t bytes;
  int owner;  // A device, kPinned or kRegistered.
  char* pages = nullptr;
  std::size_t page_bytes = 0;

  void open(bool on) const {
    if (owner < 0) return;
    if (mprotect(pages, page_bytes, on ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
      fault("mprotect failed");
    }
  }

  template <class Visit>
  void for_margins(Visit visit) const {
    visit(pages, data - pages);
    visit(data + bytes, pages + page_bytes - (data + bytes));
  }
};

auto& regions() {
  static auto& all = *new std::map<const char*, Region>;
  return all;
}

const Region* find(const void* address) {
  const char* byte = static_cast<const char*>(address);
  auto after = regions().upper_bound(byte);
  if (after == regions().begin()) return nullptr;
  const Region& region = (--after)->second;
  return byte < region.data + region.bytes ? &region : nullptr;
}

bool on_device(const Region* region) { return region != nullptr && region->owner >= 0; }

bool overruns(const void* address, std::size_t bytes) {
  const Region* region = find(address);
  return region != nullptr &&
         static_cast<const char*>(address) + bytes > region->data + region->bytes;
}

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

cudaError_t allocate(void** memory, std::size_t bytes, int owner) {
  if (const auto error = refuse_during_capture()) return error;
  *memory = nullptr;
  if (bytes == 0) return cudaSuccess;
  const std::size_t page_bytes = round_up(bytes, page);
  // Each kernel opens and closes every region, which costs far less in huge pages.
  const std::size_t unit = bytes >= kHugePage && bytes < kHuge ? kHugePage : page;
  void* mapping = mmap(nullptr, page_bytes + unit + page, PROT_NONE, kMapFlags, -1, 0);
  if (mapping == MAP_FAILED) return cudaErrorMemoryAllocation;
  char* pages =
      static_cast<char*>(mapping) + unit - reinterpret_cast<std::uintptr_t>(mapping) % unit;
  if (unit > page) madvise(pages, page_bytes, MADV_HUGEPAGE);
  if (mprotect(pages, page_bytes, PROT_READ | PROT_WRITE) != 0) return cudaErrorMemoryAllocation;
  const Region region{pages + page_bytes - round_up(bytes, kAlignment), bytes, owner, pages,
                      page_bytes};
  if (bytes < kHuge) fill_with_garbage(region.data, bytes);
  region.for_margins([](char* margin, std::size_t size) {
    std::memset(margin, kCanary, size);
    ASAN_POISON_MEMORY_REGION(margin, size);
  });
  region.open(false);
  regions().emplace(region.data, region);
  count_allocation();
  totals.device_allocations += owner >= 0 ? 1 : 0;
  *memory = region.data;
  return cudaSuccess;
}

/// The addresses are never used again, so that a late access faults.
void unmap(const Region& region) {
  region.open(true);
  region.for_margins([](char* margin, std::size_t size) {
    static const std::vector<char>& canaries = *new std::vector<char>(page, kCanary);
    ASAN_UNPOISON_MEMORY_REGION(margin, size);
    if (std::memcmp(margin, canaries.data(), size) != 0) fault("a write outside an allocation");
  });
  if (mmap(region.pages, region.page_bytes, PROT_NONE, kMapFlags | MAP_FIXED, -1, 0) ==
      MAP_FAILED) {
    fault("mmap failed");
  }
}

/// CUDA does not promise to wait for queued work here, so this does not.
cudaError_t release(void* memory, bool (*fits)(int owner), cudaError_t otherwise) {
  if (const auto error = refuse_during_capture()) return error;
  if (memory == nullptr) return cudaSuccess;
  const Region* region = find(memory);
  if (region == nullptr || region->data != memory || !fits(region->owner)) return otherwise;
  if (region->owner != kRegistered) unmap(*region);
  regions().erase(static_cast<const char*>(memory));
  --totals.live;
  return cudaSuccess;
}

/// Opens the region of an address that was known to CUDA when the work was queued.
class Touch {
 public:
  Touch(const void* address, bool known) : region_(known ? find(address) : nullptr) {
    if (known && region_ == nullptr) fault("memory was freed while queued work still used it");
    if (known) region_->open(true);
  }
  ~Touch() {
    if (region_ != nullptr) region_->open(false);
  }
  Touch(const Touch&) = delete;
  Touch& operator=(const Touch&) = delete;

 private:
  const Region* region_;
};

cudaError_t copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                 cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const Region *target = find(to), *source = find(from);
  const int direction = (on_device(source) ? 2 : 0) + (on_device(target) ? 1 : 0);
  if (kind != cudaMemcpyDefault && kind != direction) return cudaErrorInvalidValue;
  if (to == nullptr || from == nullptr || overruns(to, bytes) || overruns(from, bytes)) {
    return cudaErrorInvalidValue;
  }
  std::vector<char> staged;
  if (target == nullptr || source == nullptr) {
    if (is_capturing(stream)) fault("a captured copy uses pageable memory");
    ++totals.pageable_copies;
  }
  if (source == nullptr) {
    staged.assign(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
  }
  const Activity activity = direction == cudaMemcpyHostToDevice   ? Activity::upload
                            : direction == cudaMemcpyDeviceToHost ? Activity::download
                                                                  : Activity::other;
  return enqueue(stream, activity, [=, known = target != nullptr, staged = std::move(staged)] {
    const Touch write(to, known), read(from, staged.empty());
    std::memmove(to, staged.empty() ? from : staged.data(), bytes);
  });
}

void set_bytes(char* to, int value, std::size_t bytes) {
  const Touch write(to, true);
  if (value != 0 || bytes < kHuge || !on_device(find(to))) {
    std::memset(to, value, bytes);
    return;
  }
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  const std::size_t head = round_up(address, page) - address, tail = (address + bytes) % page;
  std::memset(to, 0, head);
  if (madvise(to + head, bytes - head - tail, MADV_DONTNEED) != 0) fault("madvise failed");
  std::memset(to + bytes - tail, 0, tail);
}

}  // namespace

// Huge as a float of any width, and as an integer.
void fill_with_garbage(void* memory, std::size_t bytes) { std::memset(memory, 0x7B, bytes); }

bool is_pageable(const void* address) {
  const char* byte = static_cast<const char*>(address);
  // One past the end is a fair pointer too.
  if (find(byte) != nullptr || find(byte - 1) != nullptr) return false;
  unsigned char resident = 0;
  char* start = const_cast<char*>(byte) - reinterpret_cast<std::uintptr_t>(byte) % page;
  return mincore(start, 1, &resident) == 0 && (resident & 1) != 0;
}

void copy_now(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  if (overruns(to, bytes) || overruns(from, bytes)) fault("a copy overruns its allocation");
  const Touch write(to, find(to) != nullptr), read(from, find(from) != nullptr);
  std::memmove(to, from, bytes);
}

int owner_of(const void* address) {
  const Region* region = find(address);
  return region == nullptr ? -2 : std::max(region->owner, -1);
}

DeviceAccess::DeviceAccess(int device) : device_(device) {
  for (const auto& [start, region] : regions()) {
    if (region.owner == device_) region.open(true);
  }
}

DeviceAccess::~DeviceAccess() {
  for (const auto& [start, region] : regions()) {
    if (region.owner == device_) region.open(false);
  }
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return call([&] { return allocate(memory, bytes, current_device()); });
}

cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return call([&] { return allocate(memory, bytes, kPinned); });
}

cudaError_t cudaFree(void* memory) {
  const auto fits = [](int owner) { return owner >= 0; };
  return call([&] { return release(memory, fits, cudaErrorInvalidValue); });
}

cudaError_t cudaFreeHost(void* memory) {
  const auto fits = [](int owner) { return owner == kPinned; };
  return call([&] { return release(memory, fits, cudaErrorInvalidValue); });
}

cudaError_t cudaHostRegister(void* memory, std::size_t bytes, unsigned) {
  return call([&] {
    if (const auto error = refuse_during_capture()) return error;
    if (memory == nullptr || bytes == 0) return cudaErrorInvalidValue;
    char* data = static_cast<char*>(memory);
    const auto next = regions().lower_bound(data);
    if (find(data) != nullptr || (next != regions().end() && next->first < data + bytes)) {
      return cudaErrorHostMemoryAlreadyRegistered;
    }
    regions().emplace(data, Region{data, bytes, kRegistered});
    count_allocation();
    return cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* memory) {
  const auto fits = [](int owner) { return owner == kRegistered; };
  return call([&] { return release(memory, fits, cudaErrorHostMemoryNotRegistered); });
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned flags) {
  return call([&] {
    if (flags != 0 || find(host) == nullptr || on_device(find(host))) return cudaErrorInvalidValue;
    *device = host;
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&] { return copy(to, from, bytes, kind, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return call([&] {
    if (const auto error = copy(to, from, bytes, kind, nullptr)) return error;
    return synchronize(nullptr);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return call([&] {
    if (bytes == 0) return cudaSuccess;
    if (find(to) == nullptr || overruns(to, bytes)) return cudaErrorInvalidValue;
    return enqueue(stream, Activity::other,
                   [=] { set_bytes(static_cast<char*>(to), value, bytes); });
  });
}
