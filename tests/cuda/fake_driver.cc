#include "tests/cuda/fake_driver.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <utility>

// NOLINTBEGIN(readability-identifier-naming, performance-no-int-to-ptr): these are CUDA's.
struct CUctx_st {
  CUdevice device = 0;
  int green_cluster = 0;  // The largest of a green context.
};
struct CUstream_st {
  CUcontext context;
};
struct CUevent_st {
  double seconds = 0;
};
struct CUkern_st {
  std::string name;
  int most_shared_bytes = 48 << 10;
};

namespace {

constexpr CUresult kOk = CUDA_SUCCESS;

std::mutex mutex;
CUctx_st primary;
double clock_seconds = 0;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

CUresult require(bool holds, const char* violation) {
  if (!holds) fake_driver()->violations.emplace_back(violation);
  return holds ? kOk : CUDA_ERROR_INVALID_VALUE;
}

template <typename T, typename Value>
CUresult give(T* out, Value value) {
  *out = value;
  return kOk;
}

CUresult wait_for(CUstream stream) {
  CUstream capturing = fake_driver()->capturing;
  return require(capturing == nullptr ||
                     (stream != capturing && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED),
                 "a wait during a capture");
}

int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoi(text) : otherwise;
}

CUresult get_version(int* version) {
  return give(version, number_in("FAKE_DRIVER_VERSION", 13000));
}

CUcontext green_context_of(CUstream stream) {
  CUcontext context = stream != nullptr ? stream->context : current();
  return context != nullptr && context->green_cluster != 0 ? context : nullptr;
}

CUresult create_stream(CUstream* stream, unsigned /*flags*/) {
  static auto* const kGreen = new std::map<int, CUctx_st>;
  const int cluster = fake_driver()->green_cluster;
  CUcontext green = &((*kGreen)[cluster] = {0, cluster});
  return give(stream, new CUstream_st{cluster != 0 ? green : current()});
}

bool has_room_for_cluster(const CUlaunchConfig& config) {
  CUcontext green = green_context_of(config.hStream);
  return green == nullptr ||
         std::ranges::none_of(std::span(config.attrs, config.numAttrs), [&](const auto& attribute) {
           return attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
                  static_cast<int>(attribute.value.clusterDim.x) > green->green_cluster;
         });
}

CUresult get_attribute(int* value, CUdevice_attribute name, CUdevice /*device*/) {
  const int capability = number_in("FAKE_DRIVER_CAPABILITY", 90);
  if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, capability / 10);
  if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return give(value, capability % 10);
  if (name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return give(value, 132);
  return give(value, name == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE ? 4096 : 0);
}

CUresult launch(const CUlaunchConfig* config, CUkernel kernel, void** /*parameters*/,
                void** /*extra*/) {
  CUstream stream = config->hStream;
  require(current() != nullptr && (stream == nullptr || stream->context == current()),
          "a launch outside its context");
  require(static_cast<int>(config->sharedMemBytes) <= kernel->most_shared_bytes,
          "shared memory with no opt-in");
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    require(
        attribute.value.clusterDim.x <= 8 && config->gridDimX % attribute.value.clusterDim.x == 0,
        "a bad cluster");
  }
  if (!has_room_for_cluster(*config)) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  clock_seconds +=
      fake_driver()->on_launch ? fake_driver()->on_launch(kernel->name, *config) : 0.01;
  return kOk;
}

std::map<CUdeviceptr, size_t>& allocations() {
  static auto* const kSizes = new std::map<CUdeviceptr, size_t>;
  return *kSizes;
}

CUresult allocate(CUdeviceptr* address, size_t bytes, CUmemoryPool /*pool*/, CUstream /*stream*/) {
  void* memory = nullptr;
  if (bytes > fake_driver()->free_bytes || posix_memalign(&memory, 256, bytes) != 0)
    return CUDA_ERROR_OUT_OF_MEMORY;
  allocations()[*address = reinterpret_cast<CUdeviceptr>(memory)] = bytes;
  size_t held = 0;
  for (const auto& [start, size] : allocations()) held += size;
  fake_driver()->peak_bytes = std::max(fake_driver()->peak_bytes, held);
  return kOk;
}

CUresult release(CUdeviceptr address, CUstream /*stream*/) {
  fake_driver()->pooled_bytes += allocations().extract(address).mapped();
  std::free(reinterpret_cast<void*>(address));
  return kOk;
}

CUresult load_kernel(CUkernel* kernel, CUlibrary /*library*/, const char* name) {
  static auto* const kKernels = new std::vector<CUkernel>;
  return give(kernel, kKernels->emplace_back(new CUkern_st{name}));
}

template <typename Handle>
CUresult destroy(Handle handle) {
  delete handle;
  return kOk;
}

// Wraps a function so that it is counted, and runs alone.
template <int kUnique, typename... Args>
std::pair<const std::string, void*> entry(const char* name, CUresult (*function)(Args...)) {
  static const char* const kName = name;
  static CUresult (*const kFunction)(Args...) = function;
  return {name, reinterpret_cast<void*>(+[](Args... args) {
            const std::lock_guard lock(mutex);
            ++fake_driver()->calls[kName];
            return kFunction(args...);
          })};
}

#define FAKE(name, ...) entry<__COUNTER__>(#name, +__VA_ARGS__)

std::map<std::string, void*> make_functions() {
  return {
      FAKE(cuInit, [](unsigned) { return kOk; }),
      FAKE(cuDriverGetVersion, get_version),
      FAKE(cuGetErrorName, [](CUresult, const char** name) { return give(name, "CUDA_ERROR"); }),
      FAKE(cuGetErrorString,
           [](CUresult error, const char** text) {
             return give(text, error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused");
           }),
      FAKE(cuDeviceGetCount, [](int* count) { return give(count, 2); }),
      FAKE(cuDeviceGet, [](CUdevice* device, int ordinal) { return give(device, ordinal); }),
      FAKE(cuDeviceGetName,
           [](char* name, int size, CUdevice device) {
             std::string(device == 0 ? "Fake H100" : "Another card").copy(name, size);
             return kOk;
           }),
      FAKE(cuDeviceGetAttribute, get_attribute),
      FAKE(cuDeviceTotalMem, [](size_t* bytes, CUdevice) { return give(bytes, size_t{80} << 30); }),
      FAKE(cuDevicePrimaryCtxRetain,
           [](CUcontext* context, CUdevice device) {
             static CUctx_st second{1};
             return give(context, device == 0 ? &primary : &second);
           }),
      FAKE(cuCtxGetCurrent, [](CUcontext* context) { return give(context, current()); }),
      FAKE(cuCtxGetDevice,
           [](CUdevice* device) {
             return current() == nullptr ? CUDA_ERROR_INVALID_CONTEXT
                                         : give(device, current()->device);
           }),
      FAKE(cuCtxPushCurrent,
           [](CUcontext context) { return give(&contexts.emplace_back(), context); }),
      FAKE(cuCtxPopCurrent,
           [](CUcontext* context) {
             *context = current();
             contexts.pop_back();
             return kOk;
           }),
      FAKE(cuStreamCreate, create_stream),
      FAKE(cuStreamDestroy, destroy<CUstream>),
      FAKE(cuStreamGetCtx,
           [](CUstream stream, CUcontext* context) {
             // As CUDA 12 does.
             if (green_context_of(stream) != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
             return give(context, stream->context);
           }),
      FAKE(cuStreamGetGreenCtx,
           [](CUstream stream, CUcontext* green) { return give(green, green_context_of(stream)); }),
      FAKE(cuCtxFromGreenCtx,
           [](CUcontext* context, CUcontext green) { return give(context, green); }),
      FAKE(cuCtxGetId, [](CUcontext, uint64_t* id) { return give(id, 1); }),
      FAKE(cuOccupancyMaxActiveClusters,
           [](int* clusters, CUkernel, const CUlaunchConfig* config) {
             return give(clusters, has_room_for_cluster(*config) ? 1 : 0);
           }),
      FAKE(cuStreamIsCapturing,
           [](CUstream stream, CUstreamCaptureStatus* status) {
             const bool active = stream != nullptr && stream == fake_driver()->capturing;
             return give(status,
                         active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
           }),
      FAKE(cuStreamSynchronize, wait_for),
      FAKE(
          cuThreadExchangeStreamCaptureMode,
          [](CUstreamCaptureMode* mode) { return give(mode, std::exchange(capture_mode, *mode)); }),
      FAKE(cuLibraryLoadData,
           [](CUlibrary*, const char* cubin, void*, void*, unsigned, void*, void*, unsigned) {
             return require(std::strncmp(cubin, "\177ELF", 4) == 0, "a binary that is not a cubin");
           }),
      FAKE(cuLibraryGetKernel, load_kernel),
      FAKE(cuKernelGetFunction,
           [](CUfunction*, CUkernel) {
             return require(current() != nullptr, "a load with no context");
           }),
      FAKE(cuKernelSetAttribute, [](CUfunction_attribute, int bytes, CUkernel kernel,
                                    CUdevice) { return give(&kernel->most_shared_bytes, bytes); }),
      FAKE(cuLaunchKernelEx, launch),
      FAKE(cuTensorMapEncodeTiled,
           [](void* map, int, unsigned, uintptr_t base, const uint64_t*, const uint64_t* strides) {
             std::memset(map, 0xff, sizeof(CUtensorMap));
             return require((base | strides[0]) % 16 == 0, "a misaligned tensor map");
           }),
      FAKE(cuMemPoolCreate, [](CUmemoryPool*, const void*) { return kOk; }),
      FAKE(cuMemPoolSetAttribute, [](CUmemoryPool, int, void*) { return kOk; }),
      FAKE(cuMemPoolTrimTo,
           [](CUmemoryPool, size_t bytes) { return give(&fake_driver()->pooled_bytes, bytes); }),
      FAKE(cuMemAllocFromPoolAsync, allocate),
      FAKE(cuMemFreeAsync, release),
      FAKE(cuMemcpyAsync,
           [](void* to, const void* from, size_t bytes, CUstream) {
             std::memcpy(to, from, bytes);
             return kOk;
           }),
      FAKE(cuMemsetD8Async,
           [](void* to, unsigned char byte, size_t bytes, CUstream) {
             std::memset(to, byte, bytes);
             return kOk;
           }),
      FAKE(cuEventCreate, [](CUevent* event, unsigned) { return give(event, new CUevent_st); }),
      FAKE(cuEventDestroy, destroy<CUevent>),
      FAKE(cuEventRecord,
           [](CUevent event, CUstream) { return give(&event->seconds, clock_seconds); }),
      FAKE(cuEventQuery,
           [](CUevent) { return fake_driver()->busy ? CUDA_ERROR_NOT_READY : wait_for(nullptr); }),
      FAKE(cuEventSynchronize, [](CUevent) { return wait_for(nullptr); }),
      FAKE(cuEventElapsedTime,
           [](float* milliseconds, CUevent start, CUevent end) {
             return give(milliseconds, static_cast<float>((end->seconds - start->seconds) * 1e3));
           }),
  };
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

grpojit::test::FakeDriver* fake_driver() {
  static auto* const kDriver = new grpojit::test::FakeDriver;
  return kDriver;
}

// As in the real one, a function that is missing is a success with a null pointer.
CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int /*version*/, cuuint64_t /*flags*/,
                             CUdriverProcAddressQueryResult* /*result*/) {
  static const auto* const kFunctions = new std::map<std::string, void*>(make_functions());
  const char* lacking = std::getenv("FAKE_DRIVER_LACKS");
  const bool has =
      kFunctions->contains(symbol) && (lacking == nullptr || std::strcmp(lacking, symbol) != 0);
  return give(pfn, has ? kFunctions->at(symbol) : nullptr);
}

CUresult cuDriverGetVersion(int* driverVersion) { return get_version(driverVersion); }

// NVRTC looks for this one by name.
CUresult cuInit(unsigned /*flags*/) {
  ++fake_driver()->calls["cuInit"];
  return CUDA_ERROR_NO_DEVICE;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming, performance-no-int-to-ptr)
