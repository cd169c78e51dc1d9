#include <cstdlib>
#include <string_view>

#include "backend/cpu/cpu_backend.h"
#include "core/text.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace halfstep::cpu {

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  // The builtin also asks whether the system saves the wide registers. Clang's lacks F16C.
  static const bool kHasF16c = [] {  // Once, since cpuid traps in a virtual machine.
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  }();
  const bool avx2 = kHasF16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&kernels_avx512);
  }
  if (avx2) found.push_back(&kernels_avx2);
#elif defined(__aarch64__)
  found.push_back(&kernels_neon);
#endif
  found.push_back(&kernels_baseline);
  return found;
}

bool has_bfloat16_products() {
#ifdef __x86_64__
  return &chosen_kernels() == &kernels_avx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool prefers_near_prefetch() {
#ifdef __x86_64__
  static const bool kPrefers = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool amd = __builtin_cpu_is("amd") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0;
    const bool from_zen5 = amd && ((eax >> 8) & 0xF) + ((eax >> 20) & 0xFF) >= 0x1A;
    return from_zen5 || __builtin_cpu_is("intel");
  }();
  return kPrefers;
#else
  return false;
#endif
}

const Kernels& chosen_kernels() {
  const auto available = available_kernels();
  const char* wanted = std::getenv("HALFSTEP_ISA");
  if (wanted == nullptr || *wanted == '\0') return *available.front();
  std::string names;
  for (const auto* kernels : available) {
    if (std::string_view(wanted) == kernels->name) return *kernels;
    names += cat(names.empty() ? "" : ", ", kernels->name);
  }
  throw ArgumentError(cat("HALFSTEP_ISA is '", wanted, "', but this processor runs only ", names,
                          ". Choose one of those, or unset it."));
}

}  // namespace halfstep::cpu
