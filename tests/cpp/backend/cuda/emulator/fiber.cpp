#include "fiber.h"

#include <cuda_runtime.h>
#include <sys/mman.h>

#include "sanitizer.h"

// Pushes the registers that a call preserves, stores the stack pointer in `*from`, and pops them
// from `to`. swapcontext would do too, at the price of a system call.
extern "C" void emulator_switch_stack(void** from, void* to);

#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
emulator_switch_stack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  pop %rcx
  jmp *%rcx
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .macro frame op
  \op x19, x20, [sp]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  .balign 4
emulator_switch_stack:
  sub sp, sp, 160
  frame stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  frame ldp
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "The CUDA emulator runs on x86-64 and aarch64."
#endif

namespace emulator {
namespace {

constexpr std::size_t kGuardBytes = 64 << 10, kStackBytes = 256 << 10;

Fiber* resumed = nullptr;

#ifdef EMULATOR_ASAN
constexpr auto leave = __sanitizer_start_switch_fiber;
constexpr auto arrive = __sanitizer_finish_switch_fiber;
#else
void leave(void**, const void*, std::size_t) {}
void arrive(void*, const void**, std::size_t*) {}
#endif

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, kGuardBytes, PROT_NONE) != 0) {
    fault("no memory for a thread's stack");
  }
  stack_ = static_cast<std::byte*>(mapping) + kGuardBytes;
  // Stacks that all began on a page's border would fight over the same cache sets.
  static std::size_t made = 0;
  const std::size_t stagger = made++ % 64 * 320;
  auto** frame = reinterpret_cast<void (**)()>(stack_ + kStackBytes - stagger) - kFrameWords;
  frame[kReturnWord] = start;
  registers_ = static_cast<void*>(frame);
}

void Fiber::start() {
  arrive(nullptr, &resumed->caller_stack_, &resumed->caller_stack_bytes_);
  resumed->body_();
}

void Fiber::resume() {
  resumed = this;
  void* fake_stack = nullptr;
  leave(&fake_stack, stack_, kStackBytes);
  emulator_switch_stack(&caller_, registers_);
  arrive(fake_stack, nullptr, nullptr);
}

void Fiber::suspend() {
  void* fake_stack = nullptr;
  leave(&fake_stack, caller_stack_, caller_stack_bytes_);
  emulator_switch_stack(&registers_, caller_);
  arrive(fake_stack, &caller_stack_, &caller_stack_bytes_);
}

}  // namespace emulator
