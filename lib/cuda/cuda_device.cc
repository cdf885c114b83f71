#include "lib/cuda/cuda_device.h"

#include <absl/cleanup/cleanup.h>

#include <array>
#include <limits>
#include <memory>

#include "lib/base/errors.h"
#include "lib/cuda/cublaslt.h"
#include "lib/cuda/driver.h"
#include "lib/cuda/event_stopwatch.h"
#include "lib/cuda/nvrtc_compiler.h"
#include "lib/jit/once_map.h"

namespace grpojit::cuda {
namespace {

CUstream to_stream(jit::Stream stream) { return static_cast<CUstream>(stream); }
CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Lets set-up calls, which queue nothing, run while some stream is being captured.
class CaptureSafeScope {
 public:
  explicit CaptureSafeScope(const Driver& driver) : driver_(driver) { exchange(); }
  ~CaptureSafeScope() { exchange(); }
  CaptureSafeScope(const CaptureSafeScope&) = delete;
  CaptureSafeScope& operator=(const CaptureSafeScope&) = delete;

 private:
  void exchange() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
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
      GRPOJIT_RETURN_IF_ERROR(cu_.check(cu_.cuStreamGetCtx(to_stream(stream), &wanted),
                                        "finding the stream's context"));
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
    GRPOJIT_RETURN_IF_ERROR(cu_.check(
        cu_.cuLibraryLoadData(&library, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading a cubin"));
    std::vector<jit::KernelHandle> kernels;
    for (const char* name : names) {
      CUkernel kernel = nullptr;
      CUfunction loaded_now = nullptr;
      GRPOJIT_RETURN_IF_ERROR(
          cu_.check(cu_.cuLibraryGetKernel(&kernel, library, name), "finding a kernel"));
      GRPOJIT_RETURN_IF_ERROR(
          cu_.check(cu_.cuKernelGetFunction(&loaded_now, kernel), "loading a kernel"));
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
    std::array<CUlaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (shape.cluster > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    }
    // Every kernel starts by waiting for the one before it. Graphs take such launches from 12.3.
    if (info_.target.has_clusters && cu_.version >= 12030) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = static_cast<unsigned>(shape.threads),
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                                .hStream = to_stream(stream),
                                .attrs = attributes.data(),
                                .numAttrs = count};
    void* parameter = const_cast<void*>(args);
    return cu_.check(
        cu_.cuLaunchKernelEx(&config, static_cast<CUfunction>(kernel), &parameter, nullptr),
        "launching a kernel");
  }

  absl::Status prepare_products() override { return cublaslt().status(); }

  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    GRPOJIT_ASSIGN_OR_RETURN(const Cublaslt* library, cublaslt());
    return library->multiply(product, stream);
  }

  absl::Status encode_tensor_map(const jit::Matrix& matrix, int box_rows,
                                 abi::TensorMap& map) override {
    // A training loop describes the same few matrices in every step.
    struct Encoded {
      abi::TensorMap map;
      jit::Matrix matrix;
      int box_rows;
    };
    thread_local struct {
      std::array<Encoded, 16> known{};
      size_t oldest = 0;
      size_t next = 0;  // They come in the same order, so a search starts after the last find.
    } recent;
    for (size_t i = 0; i < recent.known.size(); ++i) {
      const Encoded& known = recent.known[recent.next++ % recent.known.size()];
      if (known.matrix != matrix || known.box_rows != box_rows) continue;
      map = known.map;
      return absl::OkStatus();
    }
    static_assert(sizeof(map) == sizeof(CUtensorMap));
    const std::array<cuuint64_t, 2> sizes{static_cast<cuuint64_t>(matrix.columns),
                                          static_cast<cuuint64_t>(matrix.rows)};
    const cuuint64_t pitch = matrix.pitch * abi::element_bytes(matrix.element);
    const std::array<cuuint32_t, 2> box{abi::kBoxSide, static_cast<cuuint32_t>(box_rows)};
    const std::array<cuuint32_t, 2> steps{1, 1};
    GRPOJIT_RETURN_IF_ERROR(cu_.check(
        cu_.cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&map),
                                   CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix.data, sizes.data(),
                                   &pitch, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a matrix for TMA"));
    recent.known[recent.oldest++ % recent.known.size()] = {map, matrix, box_rows};
    return absl::OkStatus();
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

absl::StatusOr<int> driver_version() {
  GRPOJIT_ASSIGN_OR_RETURN(const Driver* cu, driver());
  return cu->version;
}

absl::StatusOr<jit::Device*> open_device(int ordinal) {
  static auto* const kDevices = new jit::OnceMap<int, jit::Device*>;
  GRPOJIT_ASSIGN_OR_RETURN(jit::Device* const* device,
                           kDevices->get(ordinal, [&] { return make_device(ordinal); }));
  return *device;
}

}  // namespace grpojit::cuda
