// Autograd asks PyTorch's CUDA hooks for a context even when its tensors are fake. These claim one, with no driver.
#include <ATen/detail/CUDAHooksInterface.h>

namespace at {

struct HooksWithoutDriver : CUDAHooksInterface {
  explicit HooksWithoutDriver(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  long versionCUDART() const override { return 13000; }
  std::string showConfig() const override { return ""; }
};

C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, HooksWithoutDriver);

}  // namespace at
