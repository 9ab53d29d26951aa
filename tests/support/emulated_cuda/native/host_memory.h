// Pinned memory, the non-blocking copies to and from it, and the host's waits, which complete those copies.
#pragma once

#include <unistd.h>

#include <list>
#include <map>

#include "device_memory.h"

namespace emulated {

inline auto& pinned_ranges = *new std::map<const char*, size_t>;

inline void pin(const void* pointer, size_t bytes) {
  Lock lock(state_mutex);
  pinned_ranges[static_cast<const char*>(pointer)] = bytes;
}

inline void unpin(const void* pointer) {
  Lock lock(state_mutex);
  pinned_ranges.erase(static_cast<const char*>(pointer));
}

inline bool is_pinned(const void* pointer) {
  Lock lock(state_mutex);
  auto after = pinned_ranges.upper_bound(static_cast<const char*>(pointer));
  if (after == pinned_ranges.begin()) return false;
  auto [begin, bytes] = *std::prev(after);
  return pointer < begin + bytes;
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = bytes ? std::aligned_alloc(kAlignment, rounded_up(bytes)) : nullptr;
    if (pointer) pin(pointer, bytes);
    return {pointer, pointer, release, c10::Device(c10::kCPU)};
  }

  static void release(void* pointer) {
    unpin(pointer);
    std::free(pointer);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

// A non-blocking copy that nobody has waited for yet.
struct PendingCopy {
  c10::Storage host_storage;  // Keeps the memory alive, as PyTorch's pinned allocator would.
  char* host;
  size_t bytes;
  Launch launch;
  bool to_host;
  std::string values;  // What a copy to the host will deliver. Until then its target holds poison.
  bool delivered = false;

  bool overlaps(const at::Tensor& tensor) const {
    auto begin = static_cast<const char*>(tensor.const_data_ptr());
    return begin < host + bytes && host < begin + span_bytes(tensor);
  }
};

inline auto& pending_copies = *new std::list<PendingCopy>;
inline std::atomic<bool> any_pending_copy = false;

// Call this once the values have been copied, with the tensor on the host's side.
inline void defer_copy(const at::Tensor& host, bool to_host) {
  PendingCopy copy{host.storage(), static_cast<char*>(host.data_ptr()), span_bytes(host), last_launch(), to_host};
  if (to_host) {
    copy.values.assign(copy.host, copy.bytes);
    std::memset(copy.host, kPoison, copy.bytes);
  }
  Lock lock(state_mutex);
  pending_copies.push_back(std::move(copy));
  any_pending_copy = true;
}

inline void deliver(PendingCopy& copy) {
  if (copy.to_host && !std::exchange(copy.delivered, true)) {
    std::memcpy(copy.host, std::exchange(copy.values, {}).data(), copy.bytes);
  }
}

// The latest launch copies to or from `host`. It sees the copies that it follows, and races with the others.
inline void access_from_device(const at::Tensor& host, bool writes) {
  Lock lock(state_mutex);
  for (PendingCopy& copy : pending_copies) {
    if (!(writes || copy.to_host) || !copy.overlaps(host)) continue;
    if (stream_clocks[current_stream].follows(copy.launch)) {
      deliver(copy);
    } else {
      note("stream race", "copies on streams ", copy.launch.stream, " and ", current_stream, " share host memory");
    }
  }
}

inline void access_from_host(const at::Tensor& tensor, bool writes, const std::string& op) {
  Lock lock(state_mutex);
  for (const PendingCopy& copy : pending_copies) {
    if (!(writes || copy.to_host) || !copy.overlaps(tensor)) continue;
    if (writes) {
      note("stream race", op, " writes host memory that a copy on stream ", copy.launch.stream, " still uses");
    } else {
      note("early read", op, " reads the target of a copy on stream ", copy.launch.stream, " before any wait for it");
    }
    return;
  }
}

// This thread has learnt that the device got as far as `clock`.
inline void observe(const Clock& clock) {
  std::list<PendingCopy> finished;  // Destroyed after the lock is released, since freeing a storage may take the GIL.
  Lock lock(state_mutex);
  observed_clock.merge(clock);
  if (thread_launches) host_clock.merge(clock);
  for (auto next = pending_copies.begin(); next != pending_copies.end();) {
    auto copy = next++;
    if (!clock.follows(copy->launch)) continue;
    deliver(*copy);
    finished.splice(finished.end(), pending_copies, copy);
  }
  any_pending_copy = !pending_copies.empty();
}

inline void host_wait(const Clock& clock, const char* reason) {
  note("host wait", reason);
  report_notes();
  while (clock.stuck) pause();
  observe(clock);
}

}  // namespace emulated
