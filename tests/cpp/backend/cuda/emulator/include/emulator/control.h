// What tests can ask of the emulator beyond CUDA's API. Misuse that CUDA would not report with an
// error code ends the program: by SIGSEGV, or with a message that starts with "CUDA emulator".
#pragma once

#include <cstdint>
#include <functional>
#include <source_location>
#include <string>

namespace emulator {

/// When queued work runs. Correct code gives the same results in each order.
enum class Order : std::uint8_t {
  late,      ///< Only when the host waits, and only what that wait depends on.
  reversed,  ///< When the host waits for anything, all of it, the newest as early as it may.
  eager,     ///< As it is queued.
};

void set_order(Order order);

/// Totals since the program began.
struct Counters {
  std::int64_t calls = 0;
  std::int64_t launches = 0;
  std::int64_t kernels_run = 0;
  std::int64_t allocations = 0;  ///< Of device memory, pinned memory, streams and events.
  std::int64_t device_allocations = 0;
  std::int64_t live = 0;  ///< The allocations not yet given back.
  std::int64_t pageable_copies = 0;
  std::int64_t host_waits = 0;
  std::int64_t queued = 0;          ///< Kernels, copies and stream waits, numbered from 1.
  std::int64_t newest_awaited = 0;  ///< The highest such number that the host has waited for.
};

Counters counters();

enum class Activity : std::uint8_t { kernel, upload, download, other };

/// Something that the program asked for: work on a stream or, with no stream, a host wait.
struct Request {
  Activity activity;
  const void* stream;
  bool host_wait;
};

/// Tells `observer` of every request until it is given an empty one.
void observe(std::function<void(const Request&)> observer);

/// Lets other threads go on until `condition` holds, also from an observer. False after 20 seconds.
bool hold_until(const std::function<bool()>& condition);

/// Makes the n-th call from now fail with cudaErrorUnknown and do nothing. 0 makes none fail.
void fail_call(std::int64_t n);
/// The name of the call that was made to fail, or an empty string while it is yet to come.
std::string failed_call();

/// While on, shuffles deliver a wrong bit, as a broken device or compiler might.
void corrupt_shuffles(bool on);

/// Whether the emulator is at work, so that its use of the heap can be told from the program's.
bool busy();

/// Whether the variable HALFSTEP_EMULATOR_DROP names this barrier or wait, as "file.cu:line".
bool dropped(const std::source_location& site);

}  // namespace emulator
