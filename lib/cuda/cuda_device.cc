#include "lib/cuda/cuda_device.h"

#include <absl/cleanup/cleanup.h>

#include <array>
#include <memory>

#include "lib/base/errors.h"
#include "lib/cuda/capture_safe_scope.h"
#include "lib/cuda/cublaslt.h"
#include "lib/cuda/driver.h"
#include "lib/cuda/event_stopwatch.h"
#include "lib/cuda/nvrtc_compiler.h"
#include "lib/cuda/tensor_map.h"
#include "lib/jit/once_map.h"

namespace grpojit::cuda {
namespace {

CUstream to_stream(jit::Stream stream) { return static_cast<CUstream>(stream); }
CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class LaunchConfig {
 public:
  // An early launch is a programmatic dependent launch: it may start before the last kernel ends.
  LaunchConfig(const jit::LaunchShape& shape, jit::Stream stream, bool early)
      : config_{.gridDimX = static_cast<unsigned>(shape.blocks),
                .gridDimY = 1,
                .gridDimZ = 1,
                .blockDimX = static_cast<unsigned>(shape.threads),
                .blockDimY = 1,
                .blockDimZ = 1,
                .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                .hStream = to_stream(stream),
                .attrs = attributes_.data()} {
    if (shape.cluster > 1) {
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {static_cast<unsigned>(shape.cluster),
                                                               1, 1};
    }
    if (early) {
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  const CUlaunchConfig* get() const { return &config_; }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.value;
  }

  std::array<CUlaunchAttribute, 2> attributes_{};
  CUlaunchConfig config_;
};

class CudaDevice final : public jit::Device {
 public:
  CudaDevice(const Driver& driver, CUdevice device, jit::DeviceInfo info)
      : cu_(driver), device_(device), info_(std::move(info)) {}

  const jit::DeviceInfo& info() const override { return info_; }
  const jit::Compiler& compiler() const override { return nvrtc_compiler(); }

  absl::Status enter(jit::Stream stream, absl::FunctionRef<absl::Status()> body) override {
    CUcontext current = nullptr;
    GRPOJIT_RETURN_IF_ERROR(cu_.check(cu_.cuCtxGetCurrent(&current), "finding the context"));
    CUcontext wanted = current;
    const bool is_default =
        stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    if (!is_default) {
      GRPOJIT_ASSIGN_OR_RETURN(wanted, context_of(stream));
    } else if (current == nullptr || !context_is_ours()) {
      GRPOJIT_ASSIGN_OR_RETURN(wanted, primary_context());
    }
    const bool switches = wanted != current;
    if (switches)
      GRPOJIT_RETURN_IF_ERROR(cu_.check(cu_.cuCtxPushCurrent(wanted), "entering the context"));
    const absl::Cleanup leave = [&] {
      if (switches) cu_.cuCtxPopCurrent(&wanted);
    };
    if (!is_default && !context_is_ours())
      return invalid("the stream does not belong to cuda:", device_);
    return body();
  }

  absl::StatusOr<std::vector<jit::KernelHandle>> load(const std::string& binary,
                                                      std::span<const char* const> names,
                                                      int shared_bytes) override {
    const CaptureSafeScope scope(cu_);
    // A library's kernels launch in any context.
    CUlibrary library = nullptr;
    GRPOJIT_RETURN_IF_ERROR(check_load(
        cu_.cuLibraryLoadData(&library, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0)));
    std::vector<jit::KernelHandle> kernels;
    for (const char* name : names) {
      CUkernel kernel = nullptr;
      CUfunction loaded_now = nullptr;
      GRPOJIT_RETURN_IF_ERROR(check_load(cu_.cuLibraryGetKernel(&kernel, library, name)));
      GRPOJIT_RETURN_IF_ERROR(check_load(cu_.cuKernelGetFunction(&loaded_now, kernel)));
      if (shared_bytes > 0) {
        GRPOJIT_RETURN_IF_ERROR(
            cu_.check(cu_.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                               shared_bytes, kernel, device_),
                      "reserving shared memory"));
      }
      kernels.push_back(kernel);
    }
    return kernels;
  }

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    // Every kernel starts by waiting for the one before it. Graphs take such launches from 12.3.
    const LaunchConfig config(shape, stream, info_.target.has_clusters && cu_.version >= 12030);
    void* parameter = const_cast<void*>(args);
    const CUresult result =
        cu_.cuLaunchKernelEx(config.get(), static_cast<CUfunction>(kernel), &parameter, nullptr);
    if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) {
      return invalid("the stream's green context cannot run clusters of ", shape.cluster,
                     " blocks; make the plan with that stream as PlanOptions::stream");
    }
    return cu_.check(result, "launching a kernel");
  }

  jit::Partition partition(jit::Stream stream) override {
    const void* green = green_context_of(stream);
    if (green == nullptr) return {};
    unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
    cu_.cuCtxGetId(nullptr, &id);
    return {green, id};
  }

  int clusters_at_once(jit::KernelHandle kernel, const jit::LaunchShape& shape,
                       jit::Stream stream) override {
    if (shape.cluster <= 1) return 1;
    const CaptureSafeScope scope(cu_);
    const LaunchConfig config(shape, stream, /*early=*/false);
    int clusters = 0;
    const CUresult result =
        cu_.cuOccupancyMaxActiveClusters(&clusters, static_cast<CUfunction>(kernel), config.get());
    if (result == CUDA_SUCCESS) return clusters;
    // Any other error is for the launch to report.
    return result == CUDA_ERROR_INVALID_CLUSTER_SIZE ? 0 : 1;
  }

  absl::Status prepare_products() override { return cublaslt().status(); }

  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    GRPOJIT_ASSIGN_OR_RETURN(const Cublaslt* library, cublaslt());
    return library->multiply(product, stream, green_context_of(stream) != nullptr);
  }

  absl::Status encode_tensor_map(const jit::Matrix& matrix, int box_rows,
                                 abi::TensorMap& map) override {
    return cuda::encode_tensor_map(cu_, info_.target, matrix, box_rows, map);
  }

  absl::StatusOr<void*> allocate(size_t bytes, jit::Stream stream) override {
    GRPOJIT_ASSIGN_OR_RETURN(const CUmemoryPool* pool, pool_.get(0, [&] { return make_pool(); }));
    CUdeviceptr address = 0;
    GRPOJIT_RETURN_IF_ERROR(
        cu_.check(cu_.cuMemAllocFromPoolAsync(&address, bytes, *pool, to_stream(stream)),
                  "allocating device memory"));
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  absl::Status release(void* memory, jit::Stream stream) override {
    return cu_.check(cu_.cuMemFreeAsync(to_address(memory), to_stream(stream)),
                     "freeing device memory");
  }

  absl::Status copy(void* destination, const void* source, size_t bytes,
                    jit::Stream stream) override {
    return cu_.check(
        cu_.cuMemcpyAsync(to_address(destination), to_address(source), bytes, to_stream(stream)),
        "copying");
  }

  absl::Status fill(void* destination, uint8_t byte, size_t bytes, jit::Stream stream) override {
    return cu_.check(cu_.cuMemsetD8Async(to_address(destination), byte, bytes, to_stream(stream)),
                     "filling memory");
  }

  absl::Status synchronize(jit::Stream stream) override {
    return cu_.check(cu_.cuStreamSynchronize(to_stream(stream)), "work on the stream");
  }

  bool is_capturing(jit::Stream stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return cu_.cuStreamIsCapturing(to_stream(stream), &status) != CUDA_SUCCESS ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  std::unique_ptr<jit::Stopwatch> stopwatch(jit::Stream stream) override {
    return std::make_unique<EventStopwatch>(cu_, to_stream(stream));
  }

  absl::Status aside(absl::FunctionRef<absl::Status(jit::Stream)> body) override {
    const CaptureSafeScope scope(cu_);
    CUstream stream = nullptr;
    GRPOJIT_RETURN_IF_ERROR(
        cu_.check(cu_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream"));
    const absl::Cleanup destroy = [&] { cu_.cuStreamDestroy(stream); };
    absl::Status status = body(stream);
    status.Update(synchronize(stream));
    if (const CUmemoryPool* pool = pool_.find(0)) cu_.cuMemPoolTrimTo(*pool, 0);
    return status;
  }

 private:
  // The driver's own error does not say that the compiler is to blame.
  absl::Status check_load(CUresult result) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    GRPOJIT_RETURN_IF_ERROR(check_nvrtc_fits_driver());
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU && info_.target.has_tcgen05) {
      return absl::UnavailableError(concat("the cubin is not for ", info_.target.name,
                                           ", whose fused route needs NVRTC 12.9 or later"));
    }
    return cu_.explain(result, "loading a cubin");
  }

  void* green_context_of(jit::Stream stream) const {
    void* green = nullptr;
    if (cu_.stream_green_context != nullptr) cu_.stream_green_context(to_stream(stream), &green);
    return green;
  }

  absl::StatusOr<CUcontext> context_of(jit::Stream stream) const {
    CUcontext context = nullptr;
    // The drivers of CUDA 12 refuse a green context's stream in cuStreamGetCtx.
    void* green = green_context_of(stream);
    GRPOJIT_RETURN_IF_ERROR(cu_.check(green != nullptr
                                          ? cu_.context_from_green(&context, green)
                                          : cu_.cuStreamGetCtx(to_stream(stream), &context),
                                      "finding the stream's context"));
    return context;
  }

  bool context_is_ours() const {
    CUdevice owner = -1;
    return cu_.cuCtxGetDevice(&owner) == CUDA_SUCCESS && owner == device_;
  }

  absl::StatusOr<CUcontext> primary_context() {
    GRPOJIT_ASSIGN_OR_RETURN(
        const CUcontext* context, primary_.get(0, [&]() -> absl::StatusOr<CUcontext> {
          CUcontext retained = nullptr;
          GRPOJIT_RETURN_IF_ERROR(
              cu_.check(cu_.cuDevicePrimaryCtxRetain(&retained, device_), "opening the device"));
          return retained;
        }));
    return *context;
  }

  absl::StatusOr<const Cublaslt*> cublaslt() {
    CUcontext context = nullptr;
    GRPOJIT_RETURN_IF_ERROR(cu_.check(cu_.cuCtxGetCurrent(&context), "finding the context"));
    return cublaslt_.get(context, [&] {
      const CaptureSafeScope scope(cu_);
      return Cublaslt::create();
    });
  }

  // A pool of our own keeps a workspace between calls without changing the application's pool.
  absl::StatusOr<CUmemoryPool> make_pool() const {
    const CaptureSafeScope scope(cu_);
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device_};
    CUmemoryPool pool = nullptr;
    GRPOJIT_RETURN_IF_ERROR(
        cu_.check(cu_.cuMemPoolCreate(&pool, &properties), "making a memory pool"));
    cuuint64_t keep = info_.default_workspace_limit;
    GRPOJIT_RETURN_IF_ERROR(
        cu_.check(cu_.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep),
                  "making a memory pool"));
    return pool;
  }

  const Driver& cu_;
  CUdevice device_;
  jit::DeviceInfo info_;
  jit::OnceMap<int, CUcontext> primary_;
  jit::OnceMap<int, CUmemoryPool> pool_;
  jit::OnceMap<CUcontext, Cublaslt> cublaslt_;
};

absl::StatusOr<jit::Device*> make_device(int ordinal) {
  GRPOJIT_ASSIGN_OR_RETURN(const int count, device_count());
  if (ordinal < 0 || ordinal >= count) {
    return absl::UnavailableError(
        concat("there is no cuda:", ordinal, "; the driver sees ", count, " devices"));
  }
  const Driver& cu = **driver();
  absl::Status status;
  const auto keep = [&](CUresult result) {
    status.Update(cu.check(result, "querying the device"));
  };
  CUdevice device = 0;
  keep(cu.cuDeviceGet(&device, ordinal));
  const auto attribute = [&](CUdevice_attribute name) {
    int value = 0;
    keep(cu.cuDeviceGetAttribute(&value, name, device));
    return value;
  };
  std::array<char, 256> name{};
  keep(cu.cuDeviceGetName(name.data(), name.size() - 1, device));
  size_t memory = 0;
  keep(cu.cuDeviceTotalMem(&memory, device));
  const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  jit::DeviceInfo info{name.data(),
                       {},
                       attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                       memory / 10,
                       static_cast<size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE))};
  GRPOJIT_RETURN_IF_ERROR(status);
  GRPOJIT_ASSIGN_OR_RETURN(info.target, target_for_capability(major, minor));
  return new CudaDevice(cu, device, std::move(info));
}

}  // namespace

absl::StatusOr<int> device_count() {
  GRPOJIT_ASSIGN_OR_RETURN(const Driver* cu, driver());
  int count = 0;
  GRPOJIT_RETURN_IF_ERROR(cu->check(cu->cuDeviceGetCount(&count), "counting devices"));
  return count;
}

absl::StatusOr<std::string> driver_version() {
  GRPOJIT_ASSIGN_OR_RETURN(const Driver* cu, driver());
  return version_text(cu->version);
}

absl::StatusOr<jit::Device*> open_device(int ordinal) {
  static auto* const kDevices = new jit::OnceMap<int, jit::Device*>;
  GRPOJIT_ASSIGN_OR_RETURN(jit::Device* const* device,
                           kDevices->get(ordinal, [&] { return make_device(ordinal); }));
  return *device;
}

}  // namespace grpojit::cuda
