// As much of CUDA and NVML as NCCL needs to set up communicators and launch calls. No kernel runs.
// rank.py makes every other function of the CUDA runtime return 0, which is success.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define GIVES(name, value) int name(int *out) { *out = value; return 0; }
#define HANDLE(name) int name(void **out) { *out = (void *)16; return 0; }
#define SUCCEEDS(name) int name() { return 0; }
#define UNSUPPORTED(name) int name() { return 3; }

enum { WARP_SIZE = 10, MULTIPROCESSORS = 16, MAJOR_VERSION = 75, SHARED_MEMORY = 97 };

GIVES(cudaGetDeviceCount, 1)
GIVES(cudaGetDevice, 0)
GIVES(cudaDeviceGetByPCIBusId, 0)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
GIVES(cuDriverGetVersion, 13000)
GIVES(cuDeviceGet, 0)
GIVES(cuDeviceGetAttribute, 0)
HANDLE(cuCtxGetCurrent)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaEventCreateWithFlags)

int cudaDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == MAJOR_VERSION     ? 9
           : attribute == MULTIPROCESSORS ? 132
           : attribute == SHARED_MEMORY   ? 232448
           : attribute == WARP_SIZE       ? 32
                                          : 0;
  return 0;
}

int cudaGetDeviceProperties(char *properties) {
  memset(properties, 0, 1008);
  return 0;
}

int cudaFuncGetAttributes(char *attributes) {
  memset(attributes, 0, 64);
  return 0;
}

int cudaDeviceGetPCIBusId(char *id, int size) {
  snprintf(id, size, "0000:81:00.0");
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) {
  *status = 0;
  return 0;
}

// Device memory is host memory that is never freed and hardly touched.
int cudaMalloc(void **memory, size_t size) {
  *memory = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return 0;
}
int cudaHostAlloc(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaMallocAsync(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaMallocFromPoolAsync(void **memory, size_t size) { return cudaMalloc(memory, size); }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
  function(argument);
  return 0;
}

static int succeed() { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
  Dl_info library;
  dladdr(succeed, &library);
  *function = dlsym(dlopen(library.dli_fname, RTLD_LAZY), name) ?: (void *)succeed;
  if (status) *status = 0;
  return 0;
}

// NCCL calls a function that NVML lacks through a null pointer, so each must be here.
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
GIVES(nvmlDeviceGetCount, 1)
GIVES(nvmlDeviceGetCount_v2, 1)
const char *nvmlErrorString() { return "not simulated"; }
int nvmlDeviceGetHandleByIndex(unsigned index, void **device) { return cuCtxGetCurrent(device); }
int nvmlDeviceGetHandleByPciBusId(char *id, void **device) { return cuCtxGetCurrent(device); }
int nvmlDeviceGetIndex(void *device, int *index) { return cudaGetDevice(index); }

int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
  *major = 9;
  *minor = 0;
  return 0;
}

int nvmlDeviceGetP2PStatus(void *one, void *other, int capability, int *status) {
  *status = 5; // Not supported.
  return 0;
}

UNSUPPORTED(nvmlDeviceGetNvLinkState)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo)
UNSUPPORTED(nvmlDeviceGetNvLinkCapability)
UNSUPPORTED(nvmlDeviceGetFieldValues)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetPlatformInfo)
UNSUPPORTED(nvmlSystemGetConfComputeSettings)
UNSUPPORTED(nvmlSystemGetConfComputeState)
