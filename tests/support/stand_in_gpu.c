// Preloaded, this makes the real OpenCL device pass for an integrated GPU with a poor driver.
//
//   LOADER    the path of the real OpenCL library
//   STAND_IN  any of these words:
//     copying   a buffer on a host pointer is a copy, and only a map brings it back
//     mali      that too, and cl_arm_import_memory_host, as revision 5 of its specification has it
//     picky     it refuses a host pointer to write-protected memory
//     liar      with mali: an import is a copy
//     wrong     every product comes out doubled
//     crash, fail, silent, watchdog
//               what each launch does after the first GOOD_LAUNCHES of its process
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { DEVICE_TYPE = 0x1000, DEVICE_NAME = 0x102B, DEVICE_EXTENSIONS = 0x1030, TYPE_GPU = 4 };
enum { ACCESS_FLAGS = 7, USE_HOST_PTR = 8, COPY_HOST_PTR = 32 };
enum { ALPHA_PLACE = 8 };  // in the record of a product
enum { OUT_OF_RESOURCES = -5, INVALID_VALUE = -30, INVALID_OPERATION = -59 };

#define REAL(name) ((__typeof__(name)*)dlsym(dlopen(getenv("LOADER"), RTLD_NOW), #name))

int clEnqueueMarkerWithWaitList(void*, unsigned, void*, void**);

static int is(const char* word) { return strstr(getenv("STAND_IN"), word) != NULL; }

// The buffers on host memory that exist.
static struct Lent {
  void* buffer;
  char* host;
  size_t size;
  int is_import, references;
} lent[64];

static struct Lent* find(void* buffer) {
  for (int i = 0; i < 64; ++i) {
    if (lent[i].buffer == buffer) return &lent[i];
  }
  return NULL;
}

int stand_in_live_buffers(void) {
  int count = 0;
  for (int i = 0; i < 64; ++i) count += lent[i].buffer != NULL;
  return count;
}

static void* remember(void* buffer, char* host, size_t size, int is_import) {
  for (int i = 0; i < 64; ++i) {
    if (lent[i].buffer && host < lent[i].host + lent[i].size && lent[i].host < host + size) {
      fputs("two buffers overlap\n", stderr);
      abort();
    }
  }
  *find(NULL) = (struct Lent){buffer, host, size, is_import, 1};
  return buffer;
}

static int is_writable(char* address) {
  char byte = *address;
  struct iovec from = {&byte, 1}, to = {address, 1};
  return process_vm_writev(getpid(), &from, 1, &to, 1, 0) == 1;
}

static int answer(const void* value, size_t size, void* to, size_t* size_out) {
  if (to) memcpy(to, value, size);
  if (size_out) *size_out = size;
  return 0;
}

int clGetDeviceInfo(void* device, unsigned name, size_t size, void* to, size_t* size_out) {
  static const uint64_t type = TYPE_GPU;
  static const char title[] = "Stand-in \033[31mGPU";
  static const char imports[] = "cl_arm_import_memory cl_arm_import_memory_host";
  if (name == DEVICE_TYPE) return answer(&type, sizeof type, to, size_out);
  if (name == DEVICE_NAME) return answer(title, sizeof title, to, size_out);
  if (name == DEVICE_EXTENSIONS && is("mali")) return answer(imports, sizeof imports, to, size_out);
  return REAL(clGetDeviceInfo)(device, name, size, to, size_out);
}

void* clCreateBuffer(void* context, uint64_t flags, size_t size, void* host, int* status) {
  if (is("wrong") && flags & COPY_HOST_PTR && size > 64) ((float*)host)[ALPHA_PLACE] = 2;
  if (!(flags & USE_HOST_PTR)) return REAL(clCreateBuffer)(context, flags, size, host, status);
  if (is("picky") && !is_writable(host)) return *status = OUT_OF_RESOURCES, NULL;
  if (is("copying") || is("mali")) flags ^= USE_HOST_PTR | COPY_HOST_PTR;
  return remember(REAL(clCreateBuffer)(context, flags, size, host, status), host, size, 0);
}

static void* import_memory(void* context, uint64_t flags, void* properties, char* host, size_t size,
                           int* status) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  *status = host && !(flags & ~(ACCESS_FLAGS | USE_HOST_PTR)) ? 0 : INVALID_VALUE;
  for (int i = 0; i < 64; ++i) {  // whole pages are mapped, and none twice
    const uintptr_t start = (uintptr_t)lent[i].host, stop = start + lent[i].size;
    if (lent[i].is_import && (uintptr_t)host / page <= (stop - 1) / page &&
        start / page <= ((uintptr_t)host + size - 1) / page) {
      *status = INVALID_OPERATION;
    }
  }
  if (*status) return NULL;
  flags = (flags & ACCESS_FLAGS) | (is("liar") ? COPY_HOST_PTR : USE_HOST_PTR);
  return remember(REAL(clCreateBuffer)(context, flags, size, host, status), host, size, 1);
}

void* clGetExtensionFunctionAddressForPlatform(void* platform, const char* name) {
  if (is("mali") && !strcmp(name, "clImportMemoryARM")) return import_memory;
  return REAL(clGetExtensionFunctionAddressForPlatform)(platform, name);
}

int clRetainMemObject(void* buffer) {
  if (find(buffer)) ++find(buffer)->references;
  return REAL(clRetainMemObject)(buffer);
}

int clReleaseMemObject(void* buffer) {
  if (find(buffer) && --find(buffer)->references == 0) *find(buffer) = (struct Lent){0};
  return REAL(clReleaseMemObject)(buffer);
}

int clEnqueueReadBuffer(void* queue, void* buffer, unsigned blocks, size_t offset, size_t size,
                        void* to, unsigned count, void* events, void** event) {
  if (find(buffer) && find(buffer)->is_import) return INVALID_OPERATION;
  return REAL(clEnqueueReadBuffer)(queue, buffer, blocks, offset, size, to, count, events, event);
}

void* clEnqueueMapBuffer(void* queue, void* buffer, unsigned blocks, uint64_t flags, size_t offset,
                         size_t size, unsigned count, void* events, void** event, int* status) {
  const struct Lent* known = find(buffer);
  if (!known || !(is("copying") || is("mali"))) {
    return REAL(clEnqueueMapBuffer)(queue, buffer, blocks, flags, offset, size, count, events,
                                    event, status);
  }
  char* to = known->host + offset;
  *status = clEnqueueReadBuffer(queue, buffer, blocks, offset, size, to, count, events, event);
  return *status ? NULL : to;
}

int clEnqueueUnmapMemObject(void* queue, void* buffer, void* mapped, unsigned count, void* events,
                            void** event) {
  if (find(buffer) && (is("copying") || is("mali"))) {
    return REAL(clEnqueueMarkerWithWaitList)(queue, count, events, event);
  }
  return REAL(clEnqueueUnmapMemObject)(queue, buffer, mapped, count, events, event);
}

int clEnqueueNDRangeKernel(void* queue, void* kernel, unsigned dims, const size_t* offset,
                           const size_t* global, const size_t* local, unsigned count, void* events,
                           void** event) {
  static int launches;
  const size_t fewer[] = {global[0], global[1], global[2] - 1};
  if (++launches > atoi(getenv("GOOD_LAUNCHES") ?: "0")) {
    if (is("crash")) abort();
    if (is("fail")) return OUT_OF_RESOURCES;
    if (is("silent")) return REAL(clEnqueueMarkerWithWaitList)(queue, count, events, event);
    if (is("watchdog")) global = fewer;  // the last work-group does not run
  }
  return REAL(clEnqueueNDRangeKernel)(queue, kernel, dims, offset, global, local, count, events,
                                      event);
}
