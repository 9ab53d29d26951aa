// The one kernel behind every other operator: it checks the arguments, and runs the CPU's kernel on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "tensors.h"

namespace emulated {

using Names = std::set<std::string, std::less<>>;

// These change only a tensor's description, and the CPU's code for that suits any device.
inline const Names kViews{"aten::as_strided",   "aten::view",            "aten::_reshape_alias", "aten::unfold",
                          "aten::view_as_real", "aten::view_as_complex", "aten::set_",           "aten::is_set_to"};
// On a GPU the host waits for these, to learn a value or the size of the result.
inline const Names kWaiting{"aten::_local_scalar_dense", "aten::nonzero",  "aten::masked_select",
                            "aten::equal",               "aten::bincount", "aten::_unique2",
                            "aten::unique_consecutive",  "aten::unique_dim"};
// These take indices from the host too, and wait for the size of a boolean mask.
inline const Names kIndexing{"aten::index", "aten::_index_put_impl_"};

// Replaces each tensor in `value`, which may be a list of them, with `change(tensor)`.
template <typename Change>
void map_tensors(c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t index = 0; index < list.size(); index++) {
      c10::IValue element = list.get(index);
      map_tensors(element, change);
      list.set(index, std::move(element));
    }
    value = std::move(list);
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

class KernelCall {
 public:
  explicit KernelCall(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {}

  void run(c10::Stack& stack) {
    RunningKernel running;
    const auto& arguments = op_.schema().arguments();
    size_t first = stack.size() - arguments.size();
    waits_ = kWaiting.count(name_) || (name_ == "aten::repeat_interleave" && stack.back().isNone());
    for (size_t index = 0; index < arguments.size(); index++) {
      c10::IValue& value = stack[first + index];
      if (value.isDevice()) {
        device_ = value.toDevice();
        value = c10::Device(c10::kCPU);
      }
      map_tensors(value, [&](const Tensor& tensor) { return argument_on_cpu(tensor, arguments[index]); });
    }
    op_.callBoxed(&stack);
    for (const auto& [tensor, alias] : written_) follow_resize(tensor, alias);
    for (size_t index = first; index < stack.size(); index++) {
      map_tensors(stack[index], [&](const Tensor& result) { return result_on_device(result); });
    }
    if (waits_) host_wait(clock_of(current_stream), name_.c_str());
    report_notes();
  }

 private:
  Tensor argument_on_cpu(const Tensor& tensor, const c10::Argument& argument) {
    bool writes = is_written(argument), is_index = argument.name() == "indices" && kIndexing.count(name_);
    if (!tensor.is_cuda()) {
      bool is_scalar = tensor.dim() == 0 && !writes;
      if (!is_scalar && !is_index) device_mismatch(name_, " got ", argument.name(), " on ", tensor.device());
      waits_ |= is_index;  // PyTorch moves them with a blocking copy.
      return tensor;
    }
    if (device_ && device_->has_index() && *device_ != tensor.device()) {
      device_mismatch(name_, " got tensors on ", *device_, " and ", tensor.device());
    }
    device_ = tensor.device();
    waits_ |= is_index && tensor.scalar_type() == c10::kBool;
    access(tensor, writes, name_.c_str());
    Tensor alias = cpu_alias(tensor);
    (writes ? written_ : read_).emplace_back(tensor, alias);
    return alias;
  }

  // The CPU's kernel may have resized an `out` argument, which moved the alias to memory of its own.
  void follow_resize(const Tensor& tensor, const Tensor& alias) {
    if (tensor.sizes() == alias.sizes() && tensor.storage().data() == alias.storage().data()) return;
    Tensor values = alias.clone();
    set_shape(tensor, alias.sizes(), alias.strides());
    cpu_alias(tensor).copy_(values);
    access(tensor, true, name_.c_str());
  }

  Tensor result_on_device(const Tensor& result) {
    for (const auto& [tensor, alias] : written_) {
      if (alias.is_same(result)) return tensor;
    }
    Tensor tensor = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    if (result.numel()) std::memcpy(tensor.data_ptr(), result.const_data_ptr(), span_bytes(result));
    access(tensor, true, name_.c_str());
    return tensor;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  optional<c10::Device> device_;
  bool waits_ = false;
  // The device's tensors with their aliases. Holding them keeps the memory alive while the kernel runs.
  std::vector<std::pair<Tensor, Tensor>> read_, written_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
  if (kViews.count(op.schema().name())) {
    BelowAutograd below;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } else {
    KernelCall(op).run(*stack);
  }
}

}  // namespace emulated
