#include "server/aggregator/driver.h"

#include <dlfcn.h>

namespace gradwire::server {

std::string DescribeUnusableGpu(const char* driver_library) {
  // The CUDA driver's error codes for "no device", and for the stub library that is used for
  // linking.
  constexpr int kNoDevice = 100;
  constexpr int kStubLibrary = 34;
  void* driver = dlopen(driver_library, RTLD_NOW);
  if (driver == nullptr) return "";
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_version = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDriverGetVersion"));
  const int result = init != nullptr && get_version != nullptr ? init(0) : kStubLibrary;
  if (result == kNoDevice || result == kStubLibrary) return "";
  if (result != 0) {
    return "the NVIDIA driver fails with error " + std::to_string(result) + ": check nvidia-smi";
  }
  int version = 0;
  get_version(&version);
  return "there is a GPU, but its driver is for CUDA " + std::to_string(version / 1000) + "." +
         std::to_string(version % 1000 / 10) + ", which is too old for this LibTorch: upgrade it";
}

}  // namespace gradwire::server
