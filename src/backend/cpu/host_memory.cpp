#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/threads.h"

namespace halfstep::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kSmallPage = 4096;
constexpr std::align_val_t kAlignment{64};

// A page that is read first maps the shared zero page, and the write after it then gets small
// pages on many kernels. Writing first, from all threads, also spreads them over NUMA nodes.
void touch(char* start, std::size_t bytes, int threads) {
  const auto size = static_cast<i64>(bytes);
  parallel_for(divide_up(size, kHugePage), worker_count(threads, size), [&](i64 page, int) {
    const std::size_t first = static_cast<std::size_t>(page) * kHugePage;
    for (std::size_t at = first; at < smaller(first + kHugePage, bytes); at += kSmallPage) {
      static_cast<volatile char*>(start)[at] = 0;
    }
  });
}

enum class InChild : u8 { copied, absent };

std::shared_ptr<void> map_pages(std::size_t bytes, InChild in_child) {
  std::size_t room = bytes + kHugePage;
  void* start = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  // A child that lacks the pages may have others at their address.
  std::shared_ptr<void> mapping(start, [room, in_child, maker = getpid()](void* p) {
    if (in_child == InChild::copied || getpid() == maker) munmap(p, room);
  });
  if (in_child == InChild::absent) madvise(start, room, MADV_DONTFORK);
  std::align(kHugePage, bytes, start, room);
  madvise(start, bytes, MADV_HUGEPAGE);  // Only advice: small pages work too.
  return {mapping, start};
}

}  // namespace

std::shared_ptr<void> allocate_host(std::size_t bytes, Paging paging, int threads) {
  if (bytes < kHugePage) {
    return {std::memset(::operator new(bytes, kAlignment), 0, bytes),
            [](void* p) { ::operator delete(p, kAlignment); }};
  }
  auto memory = map_pages(bytes, InChild::copied);
  if (paging == Paging::now) touch(static_cast<char*>(memory.get()), bytes, threads);
  return memory;
}

std::shared_ptr<void> allocate_unshared(std::size_t bytes, int threads) {
  auto memory = map_pages(bytes, InChild::absent);
  touch(static_cast<char*>(memory.get()), bytes, threads);
  return memory;
}

}  // namespace halfstep::cpu
