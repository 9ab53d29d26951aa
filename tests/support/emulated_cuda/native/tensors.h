// Making, resizing and copying the device's tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "host_memory.h"

namespace emulated {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

// A kernel's own calls must not be seen by autograd.
struct BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// Set while the device runs a CPU kernel, whose accesses are then not the host's.
inline thread_local int kernels_running = 0;

struct RunningKernel : BelowAutograd {
  RunningKernel() {
    kernels_running++;
    if (next_kernel_sticks) device_stuck = true;
    launch();
  }

  ~RunningKernel() { kernels_running--; }
};

// A CPU tensor on the same memory, which it does not keep alive.
inline Tensor cpu_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr data(tensor.storage().data_ptr().get(), c10::Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                            optional<c10::Layout>, optional<c10::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, keys, c10::dtype_or_default(dtype));
}

inline Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                    optional<c10::Device> device, optional<bool> pinned, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr data = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

inline void set_shape(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat>) {
  if (tensor.sizes() != sizes) set_shape(tensor, sizes, c10::contiguous_strides(sizes));
  return tensor;
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (!target.numel()) return target;
  RunningKernel running;
  access(source, false, "aten::copy_");
  access(target, true, "aten::copy_");
  bool to_host = target.is_cpu(), crosses = to_host || source.is_cpu();
  const Tensor& host = to_host ? target : source;
  if (crosses) access_from_device(host, to_host);
  cpu_alias(target).copy_(cpu_alias(source));

  if (crosses && non_blocking && host.is_non_overlapping_and_dense() && is_pinned(host.const_data_ptr())) {
    defer_copy(host, to_host);
  } else if (to_host) {
    host_wait(clock_of(current_stream), "a blocking copy to the host");
  } else if (crosses && !non_blocking) {  // Otherwise the driver stages pageable memory, and returns.
    host_wait(clock_of(current_stream), "a blocking copy to the device");
  }
  report_notes();
  return target;
}

}  // namespace emulated
