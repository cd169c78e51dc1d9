#include "call.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <thread>

namespace emulator {
namespace {

constexpr int kMultiprocessors = 2;

std::mutex lock;
std::atomic<bool> entered{false};  // By any thread.
thread_local bool holds_lock = false;
std::int64_t failing_call = 0;
const char* failed_function = "";
thread_local int selected_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

struct Drop {
  std::string_view file{};
  unsigned long line = 0;
};

Drop read_drop() noexcept {
  const char* variable = std::getenv("HALFSTEP_EMULATOR_DROP");
  if (variable == nullptr) return {};
  const std::string_view text = variable;
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) fault("HALFSTEP_EMULATOR_DROP must be file:line");
  return {text.substr(0, colon), std::strtoul(variable + colon + 1, nullptr, 10)};
}

const Drop drop = read_drop();

}  // namespace

Counters totals;

void fault(const char* what, const Site& site) {
  std::fprintf(stderr, "CUDA emulator: %s (%s:%u)\n", what, site.file_name(), site.line());
  std::abort();
}

bool dropped(const Site& site) {
  return site.line() == drop.line && std::string_view(site.file_name()).ends_with(drop.file);
}

Entry::Entry() {
  lock.lock();
  holds_lock = true;
  entered = true;
}

Entry::~Entry() {
  entered = false;
  holds_lock = false;
  lock.unlock();
}

void yield_lock() {
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  lock.lock();
  entered = true;
}

bool hold_until(const std::function<bool()>& condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (!condition() && std::chrono::steady_clock::now() < end) {
    holds_lock ? yield_lock() : std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return condition();
}

bool busy() { return entered; }

int current_device() { return selected_device; }

void count_allocation() {
  ++totals.allocations;
  ++totals.live;
}

Counters counters() {
  const Entry entry;
  return totals;
}

void fail_call(std::int64_t n) {
  const Entry entry;
  failing_call = totals.calls + n;
  failed_function = "";
}

std::string failed_call() {
  const std::string_view signature = failed_function;
  const std::string_view head = signature.substr(0, signature.find('('));
  return std::string(head.substr(head.find_last_of(" :") + 1));
}

bool must_fail(const Site& site) {
  if (++totals.calls != failing_call) return false;
  failed_function = site.function_name();
  return true;
}

cudaError_t remember(cudaError_t result) {
  if (result != cudaSuccess && result != cudaErrorNotReady) last_error = result;
  return result;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] {
    *count = kDevices;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] {
    *device = selected_device;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
    selected_device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return call([&] {
    if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
    *value = attribute == cudaDevAttrComputeCapabilityMajor   ? 8
             : attribute == cudaDevAttrComputeCapabilityMinor ? 6
                                                              : kMultiprocessors;
    return cudaSuccess;
  });
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t error) {
#define NAME(code) \
  case code:       \
    return #code
  switch (error) {
    NAME(cudaSuccess);
    NAME(cudaErrorInvalidValue);
    NAME(cudaErrorMemoryAllocation);
    NAME(cudaErrorInvalidConfiguration);
    NAME(cudaErrorInsufficientDriver);
    NAME(cudaErrorNoDevice);
    NAME(cudaErrorInvalidDevice);
    NAME(cudaErrorNoKernelImageForDevice);
    NAME(cudaErrorInvalidResourceHandle);
    NAME(cudaErrorIllegalState);
    NAME(cudaErrorNotReady);
    NAME(cudaErrorHostMemoryAlreadyRegistered);
    NAME(cudaErrorHostMemoryNotRegistered);
    NAME(cudaErrorStreamCaptureUnsupported);
    NAME(cudaErrorStreamCaptureInvalidated);
    NAME(cudaErrorStreamCaptureMerge);
    NAME(cudaErrorStreamCaptureUnmatched);
    NAME(cudaErrorStreamCaptureUnjoined);
    NAME(cudaErrorStreamCaptureIsolation);
    NAME(cudaErrorStreamCaptureImplicit);
    NAME(cudaErrorCapturedEvent);
    NAME(cudaErrorUnknown);
  }
#undef NAME
  return "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t) { return "from the emulator"; }
