// The two interfaces through which PyTorch's core finds CUDA's devices, streams, events and allocators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "host_memory.h"

namespace emulated {

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point recorded_at;
};

inline Event read_event(void* event) {
  Lock lock(state_mutex);
  return event ? *static_cast<Event*>(event) : Event{};
}

inline bool was_observed(const Clock& clock) {
  Lock lock(state_mutex);
  return observed_clock.follows(clock);
}

// How often a query has told this thread something new. On a GPU, each of those answers might have been "not yet".
inline thread_local int lucky_queries = 0;

inline bool has_finished(const Clock& clock) {
  lucky_queries += !was_observed(clock);
  if (!clock.stuck) observe(clock);
  return !clock.stuck;
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  static Stream stream_on(Device device, int id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, device.has_index() ? device.index() : current_device), id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  void setDevice(Device device) const override {
    check_ordinal(device.index());
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_on(device, new_stream()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return stream_on(device, new_stream()); }

  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(state_mutex);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {clock_of(stream.id()), std::chrono::steady_clock::now()};
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock(state_mutex);
    stream_clocks[stream.id()].merge(read_event(event).clock);
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return has_finished(read_event(event).clock); }
  bool queryStream(const Stream& stream) const override { return has_finished(clock_of(stream.id())); }
  void synchronizeDevice(DeviceIndex) const override { host_wait(clock_of_device(), "synchronize"); }

  void synchronizeStream(const Stream& stream) const override {
    host_wait(clock_of(stream.id()), "Stream.synchronize");
  }

  void synchronizeEvent(void* event) const override {
    Clock clock = read_event(event).clock;
    // An event that is known to have finished costs no wait.
    was_observed(clock) ? observe(clock) : host_wait(clock, "Event.synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    device_allocator.recordStream(data, stream);
  }

  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    Event start = read_event(first), end = read_event(second);
    return std::chrono::duration<double, std::milli>(end.recorded_at - start.recorded_at).count();
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace emulated

namespace at {

// PyTorch looks this class up by its name, once. That is why the library is loaded before `import torch`.
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return emulated::device_count() > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return emulated::is_pinned(pointer); }
  Allocator* getPinnedMemoryAllocator() const override { return &emulated::pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &emulated::device_allocator; }
  DeviceIndex current_device() const override { return emulated::current_device; }
  DeviceIndex getCurrentDevice() const override { return emulated::current_device; }
  DeviceIndex deviceCount() const override { return emulated::device_count(); }
  int getNumGPUs() const override { return emulated::device_count(); }
  long versionCUDART() const override { return 13000; }
  std::string showConfig() const override { return "  - An emulated CUDA device\n"; }

  // The CPU's kernels draw the random numbers, so they need the CPU's generators.
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
