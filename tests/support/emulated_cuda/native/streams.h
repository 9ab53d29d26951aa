// Devices and streams. Every kernel runs at once, and vector clocks keep the order that a GPU would guarantee.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "findings.h"

namespace emulated {

constexpr int kStreams = 96;

// A launch's place in its stream.
struct Launch {
  int stream;
  long number;
};

// For each stream, the last launch that is sure to have finished before some point in the program.
struct Clock {
  std::array<long, kStreams> finished{};
  bool stuck = false;  // The point lies behind a kernel that never ends.

  bool follows(Launch launch) const { return finished[launch.stream] >= launch.number; }

  bool follows(const Clock& other) const {
    return !other.stuck && std::ranges::equal(finished, other.finished, std::greater_equal<>());
  }

  void merge(const Clock& other) {
    for (int stream = 0; stream < kStreams; stream++) {
      finished[stream] = std::max(finished[stream], other.finished[stream]);
    }
    stuck |= other.stuck;
  }
};

inline std::array<Clock, kStreams> stream_clocks;
// What the threads that launch kernels have waited for. All that they launch afterwards follows it.
inline Clock host_clock;
// What any thread has seen finish. A thread that only watches events orders no launch until it is joined.
inline Clock observed_clock;
// From the kernel that sticks onwards, nothing finishes on any stream.
inline std::atomic<bool> next_kernel_sticks = false, device_stuck = false;

inline thread_local int current_device = 0;
inline thread_local int current_stream = 0;
inline thread_local bool thread_launches = false;

inline long setting(const char* variable, long otherwise) {
  const char* value = std::getenv(variable);
  return value && *value ? std::atol(value) : otherwise;
}

inline int device_count() {
  int installed = setting("EMULATED_CUDA_DEVICES", 8);
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return installed;
  std::string_view visible = variable;
  return visible.empty() ? 0 : std::min<int>(installed, 1 + std::count(visible.begin(), visible.end(), ','));
}

inline void check_ordinal(int device) {
  TORCH_CHECK(device == current_device || device < device_count(), "CUDA error: invalid device ordinal");
}

// As in PyTorch, streams come from a pool, in turn. Stream 0 is the default one.
inline int new_stream() {
  static std::atomic<int> made = 0;
  return 1 + made++ % (kStreams - 1);
}

inline Launch last_launch() {
  Lock lock(state_mutex);
  return {current_stream, stream_clocks[current_stream].finished[current_stream]};
}

inline void launch() {
  Lock lock(state_mutex);
  thread_launches = true;
  Clock& clock = stream_clocks[current_stream];
  clock.merge(host_clock);
  clock.finished[current_stream]++;
  clock.stuck |= device_stuck;
}

inline Clock clock_of(int stream) {
  Lock lock(state_mutex);
  stream_clocks[stream].stuck |= device_stuck;
  return stream_clocks[stream];
}

inline Clock clock_of_device() {
  Clock all;
  for (int stream = 0; stream < kStreams; stream++) all.merge(clock_of(stream));
  return all;
}

}  // namespace emulated
