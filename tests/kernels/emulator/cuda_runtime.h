// Stands in for CUDA so that a host compiler can run warp-level kernels under its sanitizers. Each lane is a
// fiber, and the lanes of one warp take turns between collectives. It supports no shared memory or block
// barriers, and finds no races; it does stop when lanes disagree about which collective comes next.
#pragma once
#include <sanitizer/common_interface_defs.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 0, unsigned y = 0) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

template <class To, class From>
To same_bits(From from) {
  To to;
  static_assert(sizeof to == sizeof from);
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcs(const T* from) {
  return *from;
}
template <class T>
void __stcs(T* to, T value) {
  *to = value;
}
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return same_bits<double>(uint64_t{high} << 32 | low);
}

namespace emulator {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 1 << 17;

struct Fiber {
  void* stack_pointer;
  const void* stack;
  size_t stack_bytes;
};

struct Lane : Fiber {
  int waiting_at;  // the line of a collective, or 0 once the kernel has returned
  uint64_t offered;
  alignas(64) char memory[kStackBytes];
};

inline Fiber scheduler;
inline Lane lanes[kLanes];
inline uint64_t exchanged[kLanes];
inline const std::function<void()>* kernel;

inline Lane& this_lane() { return lanes[threadIdx.x % kLanes]; }

// swapcontext would make two system calls for each switch. The compiler saves the registers named as
// clobbered.
__attribute__((noinline, no_sanitize_address)) inline void switch_stacks(void** leaving, void* entering) {
  asm volatile(
      "sub $128, %%rsp; push %%rbp; lea 1f(%%rip), %%rax; push %%rax; mov %%rsp, (%0); mov %1, %%rsp;"
      "pop %%rax; jmp *%%rax; 1: pop %%rbp; add $128, %%rsp"
      : "+D"(leaving), "+S"(entering)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "memory", "cc",
        "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15");
}

inline void hand_over(Fiber& from, Fiber& to) {
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  switch_stacks(&from.stack_pointer, to.stack_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

[[noreturn]] inline void lane_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    (*kernel)();
    this_lane().waiting_at = 0;
    hand_over(this_lane(), scheduler);
  }
}

inline void run_warp(unsigned first_thread) {
  do {
    for (int lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first_thread + lane;
      hand_over(scheduler, lanes[lane]);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      exchanged[lane] = lanes[lane].offered;
      if (lanes[lane].waiting_at == lanes[0].waiting_at) continue;
      std::fprintf(stderr, "lanes 0 and %d diverged, at lines %d and %d\n", lane, lanes[0].waiting_at,
                   lanes[lane].waiting_at);
      std::abort();
    }
  } while (lanes[0].waiting_at);
}

inline void launch(dim3 grid, unsigned threads, const std::function<void()>& body) {
  for (Lane& lane : lanes) {
    if (lane.stack) continue;
    auto* top = reinterpret_cast<void (**)()>(lane.memory + kStackBytes) - 2;  // aligned as after a call
    *top = lane_main;
    static_cast<Fiber&>(lane) = {top, lane.memory, kStackBytes};
  }
  kernel = &body;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
      for (unsigned first = 0; first < threads; first += kLanes) run_warp(first);
}

// Returns once every lane's value is in `exchanged`.
template <class T>
void offer(unsigned mask, T value, int line) {
  if (mask != ~0u) std::abort();
  Lane& lane = this_lane();
  lane.waiting_at = line;
  lane.offered = 0;
  std::memcpy(&lane.offered, &value, sizeof value);
  hand_over(lane, scheduler);
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  emulator::offer(mask, value, line);
  std::memcpy(&value, &emulator::exchanged[source & 31], sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ step, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  emulator::offer(mask, vote, line);
  unsigned votes = 0;
  for (int lane = 0; lane < emulator::kLanes; ++lane) votes |= unsigned(emulator::exchanged[lane]) << lane;
  return votes;
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line);
}

#define FF_LAUNCH(kernel, grid, threads, stream, ...) \
  emulator::launch(grid, threads, [&] { kernel(__VA_ARGS__); })
