// Registers the device's operators, and exports what the Python side calls.
// The other files are headers, so that the compiler reads PyTorch's own headers only once.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS

#include <torch/library.h>

#include <csignal>

#include "host_operators.h"
#include "runtime.h"

namespace emulated {

void register_kernels() {
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy);
  aten.impl("resize_", resize);
  aten.impl("record_stream", record_stream);

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    // This would choose the CPU's own attention kernel. Without it, attention is composed of plain operators.
    if (name.name == "aten::_fused_sdp_choice") continue;
    // A GPU has a kernel for this one, while the composite form would wait for the offsets.
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.name == "aten::_grouped_mm") {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    }
  }
}

// Launches a collective on the current stream. Returns whether the stream will ever get to it.
bool launch_collective(at::TensorList read, at::TensorList written) {
  launch();
  for (const Tensor& tensor : read) access(tensor, false, "a collective");
  for (const Tensor& tensor : written) access(tensor, true, "a collective");
  report_notes();
  return !clock_of(current_stream).stuck;
}

}  // namespace emulated

using namespace emulated;

extern "C" {

void emulated_start(Listener python_listener) {
  listener = python_listener;
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_kernels();
  watch_host_operators();
  auto& own = *new torch::Library(torch::Library::DEF, "emulated_cuda", std::nullopt, __FILE__, __LINE__);
  own.def("cpu_alias", cpu_alias);
  own.def("launch_collective", launch_collective);
  own.def("resize_storage", [](int64_t storage, int64_t bytes) {
    resize_storage(reinterpret_cast<c10::StorageImpl*>(storage), bytes);
  });
  std::signal(SIGRTMIN, [](int) { next_kernel_sticks = true; });
}

int emulated_device_count() { return device_count(); }
void emulated_pin(void* pointer, size_t bytes) { pin(pointer, bytes); }
void emulated_unpin(void* pointer) { unpin(pointer); }
int emulated_lucky_queries() { return lucky_queries; }
void emulated_stick_device() { next_kernel_sticks = true; }

void emulated_stick_stream() {
  Lock lock(state_mutex);
  stream_clocks[current_stream].stuck = true;
}

void emulated_thread_joined() {
  Lock lock(state_mutex);
  if (thread_launches) host_clock.merge(observed_clock);
}
}
