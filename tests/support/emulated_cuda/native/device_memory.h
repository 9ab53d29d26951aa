// The device's allocator, which also knows which launches use each block and so finds races.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <bitset>
#include <cstring>
#include <unordered_map>

#include "streams.h"

namespace emulated {

constexpr size_t kAlignment = 512;
// Bytes that nobody has written read as NaN in every floating type, and as -1 in the integers.
constexpr int kPoison = 0xff;

inline size_t rounded_up(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

struct Access {
  size_t begin, end;  // Bytes of the block.
  Launch launch;
  bool writes;
  const char* op;
};

struct Block {
  size_t bytes;
  int stream;  // The caching allocator hands freed memory out again at once, on this stream.
  long allocated_at;
  std::vector<Access> accesses;
  std::bitset<kStreams> recorded_streams;
  bool written = false;
};

// Another stream's access to a block that was freed without waiting for it.
struct AccessAfterFree {
  long freed_at;
  Access access;
};

inline auto& blocks = *new std::unordered_map<const void*, Block>;
inline auto& accesses_after_free = *new std::array<std::vector<AccessAfterFree>, kStreams>;
inline long allocator_calls = 0;
inline c10::CachingAllocator::Stat allocated_bytes, allocations;

inline void free_block(void* pointer) {
  if (!pointer) return;
  Lock lock(state_mutex);
  Block block = std::move(blocks.extract(pointer).mapped());
  for (const Access& access : block.accesses) {
    bool ordered = stream_clocks[block.stream].follows(access.launch) || host_clock.follows(access.launch);
    if (!ordered && !block.recorded_streams[access.launch.stream]) {
      accesses_after_free[block.stream].push_back({++allocator_calls, access});
    }
  }
  allocated_bytes.decrease(rounded_up(block.bytes));
  allocations.decrease(1);
  std::free(pointer);
}

inline size_t memory_limit() { return setting("EMULATED_CUDA_MEMORY", 80L << 30); }

// It caches nothing, so reserved memory equals allocated memory. Each process has the whole limit to itself.
struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = nullptr;
    if (bytes) {
      Lock lock(state_mutex);
      size_t limit = memory_limit(), used = allocated_bytes.current, wanted = rounded_up(bytes);
      auto text = c10::CachingAllocator::format_size;
      TORCH_CHECK_WITH(OutOfMemoryError, used + wanted <= limit, "CUDA out of memory. Tried to allocate ", text(wanted),
                       ". GPU ", current_device, " has a total capacity of ", text(limit), " of which ",
                       text(limit - std::min(used, limit)), " is free.");
      pointer = std::aligned_alloc(kAlignment, wanted);
      TORCH_CHECK(pointer, "The host has no memory left for the emulated device.");
      std::memset(pointer, kPoison, bytes);
      blocks[pointer] = Block{bytes, current_stream, ++allocator_calls};
      allocated_bytes.increase(wanted);
      allocations.increase(1);
    }
    return {pointer, pointer, free_block, c10::Device(c10::kCUDA, current_device)};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock(state_mutex);
    if (auto found = blocks.find(data.get()); found != blocks.end()) found->second.recorded_streams.set(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    Lock lock(state_mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = allocated_bytes;
    stats.requested_bytes[0] = allocated_bytes;
    stats.allocation[0] = stats.active[0] = allocations;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex) override {
    Lock lock(state_mutex);
    allocated_bytes.reset_peak();
    allocations.reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {
    Lock lock(state_mutex);
    allocated_bytes.reset_accumulated();
    allocations.reset_accumulated();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    Lock lock(state_mutex);
    size_t limit = memory_limit();
    return {limit - std::min<size_t>(allocated_bytes.current, limit), limit};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;

// From a tensor's first byte to its last, gaps included.
inline size_t span_bytes(const at::Tensor& tensor) {
  size_t elements = 1;
  for (int dim = 0; dim < tensor.dim(); dim++) elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  return elements * tensor.itemsize();
}

// A new block may be any that was freed before it on its stream, so its first write must follow all use of those.
inline void check_reuse(const Block& block, const char* op) {
  std::erase_if(accesses_after_free[block.stream], [&](const AccessAfterFree& old) {
    if (old.freed_at > block.allocated_at) return false;
    if (!stream_clocks[current_stream].follows(old.access.launch)) {
      note("stream race", op, " on stream ", current_stream, " may be given freed memory that ", old.access.op,
           " still uses on stream ", old.access.launch.stream);
    }
    return true;
  });
}

// Records that the latest launch reads or writes `tensor`, and notes each conflicting access that it does not follow.
inline void access(const at::Tensor& tensor, bool writes, const char* op) {
  if (!tensor.is_cuda() || !tensor.numel()) return;
  Lock lock(state_mutex);
  size_t begin = tensor.storage_offset() * tensor.itemsize();
  Access now{begin, begin + span_bytes(tensor), last_launch(), writes, op};
  auto found = blocks.find(tensor.storage().data_ptr().get());
  TORCH_CHECK(found != blocks.end() && now.end <= found->second.bytes,
              "CUDA error: an illegal memory access was encountered in ", op);
  Block& block = found->second;
  if (writes && !std::exchange(block.written, true)) check_reuse(block, op);

  std::erase_if(block.accesses, [&](const Access& old) {
    bool conflicts = (writes || old.writes) && old.begin < now.end && now.begin < old.end;
    if (conflicts && !stream_clocks[current_stream].follows(old.launch)) {
      note("stream race", op, writes ? " writes" : " reads", " on stream ", current_stream, " what ", old.op,
           old.writes ? " writes" : " reads", " on stream ", old.launch.stream);
    }
    bool covered = old.launch.stream == current_stream && now.begin <= old.begin && old.end <= now.end;
    return host_clock.follows(old.launch) || (covered && (writes || !old.writes));
  });
  block.accesses.push_back(now);
}

}  // namespace emulated
