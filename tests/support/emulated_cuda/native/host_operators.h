// Watches the operators that run on the host, for those that use memory which a non-blocking copy has yet to reach.
#pragma once

#include <ATen/record_function.h>

#include "kernels.h"

namespace emulated {

// Composite operators are judged by those that they call. `tolist` and `numpy` show only as `resolve_conj`.
inline bool uses_values(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_" || name == "aten::resolve_conj") return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !kViews.count(name);
}

inline std::unique_ptr<at::ObserverContext> check_host_operator(const at::RecordFunction& call) {
  if (!any_pending_copy || kernels_running) return nullptr;
  auto name = call.operator_name();
  auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || !uses_values(*op) || call.inputs().size() != op->schema().arguments().size()) return nullptr;

  std::vector<std::pair<Tensor, bool>> used;
  for (size_t index = 0; index < call.inputs().size(); index++) {
    c10::IValue value = call.inputs()[index];
    map_tensors(value, [&](const Tensor& tensor) {
      return used.emplace_back(tensor, is_written(op->schema().arguments()[index])).first;
    });
  }
  for (const auto& [tensor, writes] : used) {
    // The device checks its own copies. A subclass, such as DTensor, calls the operator again on plain tensors.
    if (!tensor.is_cpu() || tensor.key_set().has(c10::DispatchKey::Python) || !tensor.has_storage()) return nullptr;
  }
  for (const auto& [tensor, writes] : used) {
    if (tensor.numel()) access_from_host(tensor, writes, name->name);
  }
  report_notes();
  return nullptr;
}

inline void watch_host_operators() {
  at::addGlobalCallback(
      at::RecordFunctionCallback(check_host_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace emulated
