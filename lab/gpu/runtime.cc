// CUDA's devices, memory and kernels. build.py adds a stub for each function that is missing here.
#include "device.h"
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <set>
#include <string>
#include <sys/mman.h>

namespace {

constexpr int DEVICES = 8, MULTIPROCESSORS = 132, SHARED_BYTES = 232448, FIRST_BUS = 0x8a;
constexpr size_t MEMORY_BYTES = 80ul << 30;
constexpr size_t LARGEST_COPY = 1 << 20; // Larger ones are skipped, so memory stays untouched.

thread_local int currentDevice = 0;
thread_local cudaError_t lastError = cudaSuccess;
thread_local struct {
  dim3 grid, block;
  size_t sharedBytes;
  cudaStream_t stream;
} launch;
std::atomic<int> contexts{0}; // A bit for each device.

std::set<const void *> &sleepKernels() {
  static auto *kernels = new std::set<const void *>;
  return *kernels;
}

template <typename T> cudaError_t give(T *result, T value) {
  *result = value;
  return cudaSuccess;
}

int doNothing() { return 0; }

} // namespace

cudaError_t fail(cudaError_t error) { return error ? lastError = error : error; }
void useContext() { contexts |= 1 << currentDevice; }

extern "C" {

// Kernels compute nothing, but `torch.cuda._sleep(n)` takes n nanoseconds.
void **__cudaRegisterFatBinary(void *) {
  static void *handle;
  return &handle;
}
void __cudaRegisterFunction(void **, const char *kernel, char *, const char *name) {
  if (strstr(name, "spin_kernel"))
    sleepKernels().insert(kernel);
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  launch = {grid, block, bytes, stream};
  return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *bytes, cudaStream_t *stream) {
  *grid = launch.grid, *block = launch.block, *bytes = launch.sharedBytes;
  return give(stream, launch.stream);
}
int __cudaGetKernel(const void **result, const void *kernel) { return give(result, kernel); }
cudaError_t cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                             cudaStream_t stream) {
  useContext();
  if (sleepKernels().count(kernel)) {
    std::chrono::nanoseconds length(*static_cast<long *>(arguments[0]));
    streamOf(stream).push([length] { std::this_thread::sleep_for(length); });
  }
  return cudaSuccess;
}
int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t bytes,
                       cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, bytes, stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  return give(blocks, 2);
}

cudaError_t cudaGetLastError() {
  cudaError_t error = lastError;
  lastError = cudaSuccess;
  return error;
}
cudaError_t cudaPeekAtLastError() { return lastError; }
const char *cudaGetErrorName(cudaError_t) { return "cudaErrorSimulated"; }
const char *cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorIllegalAddress)
    return "an illegal memory access was encountered";
  return error >= cudaErrorStreamCaptureUnsupported ? "not permitted during a capture" : "simulated";
}

cudaError_t cudaGetDeviceCount(int *count) { return give(count, DEVICES); }
cudaError_t cudaGetDevice(int *device) { return give(device, currentDevice); }
cudaError_t cudaSetDevice(int device) {
  currentDevice = device;
  useContext();
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int *version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  cudaDeviceProp &p = *properties = {};
  strcpy(p.name, "Simulated H100");
  memset(p.uuid.bytes, 0xa0 + device, sizeof p.uuid.bytes);
  p.pciBusID = FIRST_BUS + device;
  p.major = 9;
  p.totalGlobalMem = MEMORY_BYTES;
  p.multiProcessorCount = MULTIPROCESSORS;
  p.warpSize = p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = 1024;
  p.maxThreadsPerMultiProcessor = 2048;
  p.sharedMemPerBlock = 49152;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = SHARED_BYTES;
  p.regsPerMultiprocessor = p.regsPerBlock = 65536;
  for (int axis = 0; axis < 3; axis++) {
    p.maxGridSize[axis] = axis ? 65535 : 2147483647;
    p.maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
  case cudaDevAttrComputeCapabilityMajor:
    return give(value, 9);
  case cudaDevAttrMultiProcessorCount:
    return give(value, MULTIPROCESSORS);
  case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    return give(value, SHARED_BYTES);
  case cudaDevAttrWarpSize:
    return give(value, 32);
  default:
    return give(value, 0);
  }
}
cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", FIRST_BUS + device);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return give(greatest, -5);
}

// Device memory is host memory that is never freed.
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return give(free, *total = MEMORY_BYTES); }
cudaError_t cudaMalloc(void **memory, size_t bytes) {
  useContext();
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return give(memory, mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0));
}
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) { return cudaMalloc(memory, bytes); }
cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) { return give(device, host); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *) {
  *attributes = {};
  return give(&attributes->device, currentDevice);
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes > LARGEST_COPY)
    return cudaSuccess;
  if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDefault) {
    std::string staged(static_cast<const char *>(from), bytes); // The host may reuse its buffer.
    streamOf(stream).push([=] { memcpy(to, staged.data(), bytes); });
  } else {
    streamOf(stream).push([=] { memmove(to, from, bytes); });
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
  if (bytes <= LARGEST_COPY)
    streamOf(stream).push([=] { memset(memory, value, bytes); });
  return cudaSuccess;
}

// The few functions of the driver whose results torch reads.
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  return give(active, contexts >> device & 1);
}
int cuCtxGetCurrent(void **context) {
  return give<void *>(context, contexts >> currentDevice & 1 ? &contexts : nullptr);
}
int cuDriverGetVersion(int *version) { return give(version, CUDART_VERSION); }
int cuDeviceGet(int *device, int index) { return give(device, index); }
int cuDeviceGetAttribute(int *value, int, int) { return give(value, 0); }
int cuGetErrorString(int, const char **text) { return give<const char *>(text, "simulated"); }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
  void *modelled = dlsym(dlopen("libcudart.so.13", RTLD_LAZY), name);
  if (status)
    *status = cudaDriverEntryPointSuccess;
  return give(function, modelled ? modelled : reinterpret_cast<void *>(doNothing));
}
}
