// CUDA's runtime, its driver, NVML and cuBLAS, as far as torch's CUDA build needs them to run with
// no GPU. `mock_card.py` says how it is used.
//
// Device memory is a file, so it is in no process's resident memory, and its addresses are
// inaccessible, as a card's are. Copies and fills are real, and finish at once. Kernels do nothing.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define PAGE_BYTES (2 * MIB)
#define SPACE_BYTES ((size_t)1 << 43)
#define MAX_RANGES 8192
#define NVML_NOT_SUPPORTED 3

// Tests set the first two before CUDA starts, and read the others.
struct {
  int64_t total_bytes, is_jetson;
  int64_t base, file;
  int64_t used_bytes, peak_bytes;  // a Jetson's peak is of the device and the process together
} mock_card;

typedef struct {
  char* start;
  size_t size;
} Range;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Range allocated[MAX_RANGES], pinned[MAX_RANGES];
static size_t next_offset;  // no address is used twice

void mock_open(int64_t total_bytes, bool is_jetson) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* space = mmap(0, SPACE_BYTES + PAGE_BYTES, PROT_NONE, flags, -1, 0);
  mock_card.total_bytes = total_bytes;
  mock_card.is_jetson = is_jetson;
  mock_card.base = ((int64_t)space + PAGE_BYTES) / PAGE_BYTES * PAGE_BYTES;
  mock_card.file = memfd_create("card", MFD_CLOEXEC);
  if (space == MAP_FAILED || ftruncate(mock_card.file, SPACE_BYTES)) abort();
}

// Memory

static size_t offset_of(const void* address) { return (size_t)address - mock_card.base; }
static bool is_on_card(const void* address) { return offset_of(address) < SPACE_BYTES; }
static size_t in_pages(size_t size) { return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

static void list(Range* ranges, Range range) {
  pthread_mutex_lock(&mutex);
  while (ranges->start) ++ranges;
  *ranges = range;
  pthread_mutex_unlock(&mutex);
}

static size_t unlist(Range* ranges, const void* start) {
  while (ranges->start != start) ++ranges;
  const size_t size = ranges->size;
  ranges->start = NULL;
  return size;
}

static char* new_addresses(size_t size) {
  const size_t offset = __sync_fetch_and_add(&next_offset, in_pages(size) + PAGE_BYTES);
  return (char*)mock_card.base + offset;
}

static int64_t resident_bytes(void) {
  long pages = 0;
  FILE* file = fopen("/proc/self/statm", "r");
  if (fscanf(file, "%*d %ld", &pages) != 1) abort();
  fclose(file);
  return pages * getpagesize();
}

static bool take(int64_t size) {
  if (mock_card.used_bytes + size > mock_card.total_bytes) return false;
  const int64_t used = __sync_add_and_fetch(&mock_card.used_bytes, size);
  const int64_t both = used + (mock_card.is_jetson ? resident_bytes() : 0);
  if (both > mock_card.peak_bytes) mock_card.peak_bytes = both;
  return true;
}

static void discard(const void* start, size_t size) {
  fallocate(mock_card.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(start), size);
}

int cudaMalloc(void** start, size_t size) {
  if (!take(size)) return cudaErrorMemoryAllocation;
  list(allocated, (Range){*start = new_addresses(size), size});
  return cudaSuccess;
}

int cudaFree(void* start) {
  const size_t size = start ? unlist(allocated, start) : 0;
  __sync_fetch_and_sub(&mock_card.used_bytes, size);
  discard(start, size);
  return cudaSuccess;
}

int cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = mock_card.total_bytes;
  *free_bytes = mock_card.total_bytes - mock_card.used_bytes;
  return cudaSuccess;
}

int cudaHostAlloc(void** start, size_t size, unsigned flags) {
  *start = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  madvise(*start, size, MADV_DONTFORK);
  list(pinned, (Range){*start, size});
  return cudaSuccess;
}

int cudaFreeHost(void* start) { return munmap(start, unlist(pinned, start)); }

int cudaPointerGetAttributes(struct cudaPointerAttributes* found, const char* address) {
  *found = (struct cudaPointerAttributes){.type = is_on_card(address) * cudaMemoryTypeDevice};
  for (const Range* range = pinned; range < pinned + MAX_RANGES; ++range) {
    if (range->start && (size_t)(address - range->start) < range->size) {
      found->type = cudaMemoryTypeHost;
    }
  }
  return cudaSuccess;
}

// The host's end is touched here and not in a system call, since it may take page faults.
static int transfer(char* to, const char* from, int filling, size_t size) {
  char buffer[1 << 16];
  if (size && ((size_t)to < MIB || (from && (size_t)from < MIB))) return cudaErrorIllegalAddress;
  for (size_t done = 0, part; done < size; done += part) {
    part = size - done < sizeof buffer ? size - done : sizeof buffer;
    if (!from) memset(buffer, filling, part);
    else if (!is_on_card(from)) memcpy(buffer, from + done, part);
    else if (pread(mock_card.file, buffer, part, offset_of(from) + done) < 0) abort();
    if (!is_on_card(to)) memcpy(to + done, buffer, part);
    else if (pwrite(mock_card.file, buffer, part, offset_of(to) + done) < 0) abort();
  }
  return cudaSuccess;
}

int cudaMemcpy(char* to, const char* from, size_t size) {
  return from || !size ? transfer(to, from, 0, size) : cudaErrorIllegalAddress;
}
int cudaMemcpyAsync(char* to, const char* from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemset(char* to, int value, size_t size) { return transfer(to, NULL, value, size); }
int cudaMemsetAsync(char* to, int value, size_t size) { return cudaMemset(to, value, size); }

// Expandable segments

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  *start = (CUdeviceptr)new_addresses(size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  return take(*handle = size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  __sync_fetch_and_sub(&mock_card.used_bytes, handle);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  discard((void*)start, size);
  return CUDA_SUCCESS;
}

// The device

int cudaGetDeviceProperties(struct cudaDeviceProp* properties) {
  *properties = (struct cudaDeviceProp){
      .name = "a mock",
      .totalGlobalMem = mock_card.total_bytes,
      .integrated = mock_card.is_jetson,
      .major = 8,
      .multiProcessorCount = 8,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1536,
      .maxBlocksPerMultiProcessor = 16,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 163 << 10,
      .sharedMemPerMultiprocessor = 164 << 10,
      .regsPerBlock = 1 << 16,
      .regsPerMultiprocessor = 1 << 16,
      .l2CacheSize = 2 * MIB,
  };
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute) {
  struct cudaDeviceProp own;
  cudaGetDeviceProperties(&own);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = own.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = own.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = own.multiProcessorCount; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = own.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = own.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxGridDimX: *value = own.maxGridSize[0]; break;
    default: *value = own.maxThreadsPerBlock;
  }
  return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes) {
  *attributes = (struct cudaFuncAttributes){
      .ptxVersion = 80, .binaryVersion = 80, .maxThreadsPerBlock = 1024, .numRegs = 32};
  return cudaSuccess;
}

// An event is the time at which it was recorded, in milliseconds.

int cudaEventRecord(double* event) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return cudaSuccess;
}
int cudaEventRecordWithFlags(double* event) { return cudaEventRecord(event); }
int cudaEventDestroy(double* event) { return free(event), cudaSuccess; }
int cudaEventElapsedTime(float* milliseconds, const double* start, const double* end) {
  return *milliseconds = *end - *start, cudaSuccess;
}

// What the allocator asks before it reports that it is out of memory. A Jetson has no answer.

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count) {
  *count = 0;
  return mock_card.is_jetson * NVML_NOT_SUPPORTED;
}

// The rest either gives one fixed answer, or does nothing.

static int nothing(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                     unsigned long long flags, int* outcome) {
  *function = dlsym(RTLD_DEFAULT, name) ?: nothing;
  if (outcome) *outcome = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

void** __cudaRegisterFatBinary(void* binary) { return calloc(8, sizeof(void*)); }
int cudaStreamIsCapturing(void* stream, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *most = -3, *least = 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  return *is_active = 1, *flags = 0;
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* count) {
  return *count = 1, 0;
}

// By an assembler's name, since `cuda.h` declares some of these with their real arguments.
#define GIVES(name, type, value)                \
  int give_##name(type* answer) __asm__(#name); \
  int give_##name(type* answer) { return *answer = value, 0; }
#define IDLE(name)                      \
  int idle_##name(void) __asm__(#name); \
  int idle_##name(void) { return 0; }

// clang-format off
GIVES(cudaGetDeviceCount, int, 1) GIVES(nvmlDeviceGetCount_v2, int, 1) GIVES(cudaGetDevice, int, 0)
GIVES(cudaDriverGetVersion, int, CUDA_VERSION) GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)
GIVES(cuDeviceGetAttribute, int, 0) GIVES(cuMemGetAllocationGranularity, size_t, PAGE_BYTES)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cudaStreamCreateWithPriority, void*, malloc(8)) GIVES(cublasCreate_v2, void*, malloc(8))
GIVES(cudaEventCreateWithFlags, void*, calloc(1, 8))
GIVES(cuCtxGetCurrent, void*, &mock_card) GIVES(__cudaGetKernel, void*, &mock_card)

IDLE(__cudaRegisterFatBinaryEnd) IDLE(__cudaUnregisterFatBinary) IDLE(__cudaRegisterFunction)
IDLE(__cudaRegisterVar) IDLE(__cudaPushCallConfiguration) IDLE(__cudaPopCallConfiguration)
IDLE(__cudaLaunchKernel) IDLE(cudaLaunchKernel) IDLE(cudaLaunchKernelExC) IDLE(cudaFuncSetAttribute)
IDLE(cudaSetDevice) IDLE(cudaDeviceSynchronize) IDLE(cudaGetLastError) IDLE(cudaPeekAtLastError)
IDLE(cudaEventQuery) IDLE(cudaEventSynchronize) IDLE(cudaStreamQuery) IDLE(cudaStreamSynchronize)
IDLE(cudaStreamWaitEvent) IDLE(cudaThreadExchangeStreamCaptureMode)
IDLE(cuInit) IDLE(cuCtxSetCurrent) IDLE(cuModuleLoadData) IDLE(cuModuleGetFunction) IDLE(cuLaunchKernel)
IDLE(nvmlInit) IDLE(nvmlInit_v2) IDLE(nvmlDeviceGetHandleByPciBusId_v2) IDLE(nvmlDeviceGetGpuFabricInfoV)
IDLE(nvmlDeviceGetNvLinkRemoteDeviceType) IDLE(nvmlDeviceGetNvLinkRemotePciInfo_v2)
IDLE(nvmlSystemGetCudaDriverVersion_v2)
IDLE(cublasDestroy_v2) IDLE(cublasSetStream_v2) IDLE(cublasSetWorkspace_v2) IDLE(cublasSetMathMode)
IDLE(cublasGetMathMode) IDLE(cublasSetPointerMode_v2) IDLE(cublasGetPointerMode_v2) IDLE(cublasLtMatmul)
IDLE(cublasGemmEx) IDLE(cublasGemmStridedBatchedEx) IDLE(cublasSgemmEx) IDLE(cublasDotEx)
IDLE(cublasSgemm_v2) IDLE(cublasSgemv_v2) IDLE(cublasSdot_v2) IDLE(cublasSgemmStridedBatched)
IDLE(cublasDgemm_v2) IDLE(cublasDgemv_v2) IDLE(cublasDdot_v2) IDLE(cublasDgemmStridedBatched)
