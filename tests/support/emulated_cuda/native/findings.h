// What the device has to report, on its way to findings.py.
#pragma once

#include <c10/util/Exception.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace emulated {

// One lock guards all of the device's state. It is never held while Python runs, which could deadlock with the GIL.
inline std::recursive_mutex& state_mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

using Listener = void (*)(const char* kind, const char* text);
inline Listener listener = nullptr;
inline thread_local std::vector<std::pair<const char*, std::string>> unreported;

template <typename... Words>
void note(const char* kind, const Words&... words) {
  unreported.emplace_back(kind, c10::str(words...));
}

// Call this without the lock, on the thread that made the notes: the listener reads that thread's Python stack.
inline void report_notes() {
  for (const auto& [kind, text] : std::exchange(unreported, {})) {
    listener(kind, text.c_str());
  }
}

// Raises as CUDA does. It is reported too, because the program may catch the error or restart the rank.
template <typename... Words>
void device_mismatch(const Words&... words) {
  note("device mismatch", words...);
  report_notes();
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but ", words...);
}

}  // namespace emulated
