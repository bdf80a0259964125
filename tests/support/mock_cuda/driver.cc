// A stand-in for libcuda.so.1 whose devices are JAX's CPU devices.
//
// XLA's streams run work at once. Every other stream runs it as late as it may, and freed memory
// is overwritten, so a missing dependency gives wrong values.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "xla/ffi/api/c_api.h"

struct CUctx_st {
  int ordinal;
};
struct CUstream_st {
  CUctx_st* context;
  bool is_xla;
  std::deque<std::function<void()>> queued = {};
  size_t done = 0;
};
struct CUevent_st {
  CUstream_st* stream;
  size_t position;
};
struct CUmod_st {
  int kernel;
};

namespace {

constexpr CUresult kOk = CUDA_SUCCESS;
CUctx_st contexts[] = {{0}, {1}, {2}, {3}};
CUstream_st xla_streams[] = {
    {contexts, true}, {contexts + 1, true}, {contexts + 2, true}, {contexts + 3, true}};
thread_local std::deque<CUcontext> entered;
std::recursive_mutex mutex;
std::map<void*, size_t> allocations;

void RunUntil(CUstream stream, size_t position) {
  const std::lock_guard lock(mutex);
  for (; stream->done < position; ++stream->done) {
    stream->queued.front()();
    stream->queued.pop_front();
  }
}

size_t End(CUstream stream) {
  const std::lock_guard lock(mutex);
  return stream->done + stream->queued.size();
}

CUresult Enqueue(CUstream stream, std::function<void()> work) {
  if (entered.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::lock_guard lock(mutex);
  stream->queued.push_back(std::move(work));
  if (stream->is_xla) RunUntil(stream, End(stream));
  return kOk;
}

CUresult Copy(void* to, const void* from, size_t bytes, CUstream stream) {
  return Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

void* Allocate(size_t bytes) {
  const std::lock_guard lock(mutex);
  void* const memory = std::memset(std::malloc(bytes), 0xA5, bytes);
  allocations[memory] = bytes;
  return memory;
}

CUresult Free(void* memory) {
  const std::lock_guard lock(mutex);
  std::memset(memory, 0xDD, allocations.at(memory));
  allocations.erase(memory);
  return kOk;
}

template <class T, class Value>
CUresult Give(T* out, Value value) {
  *out = (T)value;
  return kOk;
}

// XLA's CPU runtime has neither streams nor an initialize stage, so these supply them.
XLA_FFI_Handler* stages[4][2];
thread_local const XLA_FFI_Api* xla_api;

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* out) {
  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        out->ctx, 0};
  XLA_FFI_Error* const error = xla_api->XLA_FFI_DeviceOrdinal_Get(&device);
  out->stream = xla_streams + device.device_ordinal;
  return error;
}

template <int slot>
XLA_FFI_Error* ExecuteOnCpu(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start != nullptr) return stages[slot][1](frame);  // asks for metadata
  XLA_FFI_Api api = *(xla_api = frame->api);
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame patched = *frame;
  patched.api = &api;
  patched.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* const error = stages[slot][0](&patched)) return error;
  patched.stage = XLA_FFI_ExecutionStage_EXECUTE;
  return stages[slot][1](&patched);
}

}  // namespace

extern "C" {

// Set by the tests: they build a kernel for the host, and run it.
int (*mock_identify)(const void* image);
void (*mock_launch)(int kernel, const CUlaunchConfig*, void** parameters);
int mock_modules = 0;
int mock_device_is_full = 0;

size_t mock_allocations() { return allocations.size(); }
CUstream mock_xla_stream(int ordinal) { return xla_streams + ordinal; }

XLA_FFI_Handler* mock_execute_on_cpu(int slot, XLA_FFI_Handler* initialize,
                                     XLA_FFI_Handler* execute) {
  XLA_FFI_Handler* const wrappers[] = {ExecuteOnCpu<0>, ExecuteOnCpu<1>, ExecuteOnCpu<2>,
                                       ExecuteOnCpu<3>};
  stages[slot][0] = initialize;
  stages[slot][1] = execute;
  return wrappers[slot];
}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (*function == nullptr) *function = dlsym(self, name);
  return kOk;
}

CUresult cuInit(unsigned) { return kOk; }
CUresult cuDriverGetVersion(int* version) { return Give(version, CUDA_VERSION); }
CUresult cuGetErrorName(CUresult, const char** name) { return Give(name, "CUDA_ERROR_MOCK"); }
CUresult cuGetErrorString(CUresult, const char** text) { return Give(text, "mock error"); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return Give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, 8ull << 30); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return Give(can, 1); }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return std::strcpy(name, "Mock"), kOk; }
CUresult cuDeviceGetUuid(CUuuid* id, CUdevice device) { return std::memset(id, device, 16), kOk; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return Give(value, device == 3 ? 10 : 9);  // cuBLAS has a fault on sm_100 alone
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return Give(value, 0);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return Give(value, 4);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return Give(value, 227 << 10);
    default:
      return Give(value, 2);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Give(context, contexts + device);
}
CUresult cuCtxPushCurrent(CUcontext context) { return entered.push_back(context), kOk; }
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = entered.back();
  return entered.pop_back(), kOk;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return Give(context, entered.empty() ? nullptr : entered.back());
}
CUresult cuCtxGetDevice(CUdevice* device) { return Give(device, entered.back()->ordinal); }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return Give(id, context); }
CUresult cuCtxGetStreamPriorityRange(int* low, int* high) { return Give(low, *high = 0); }

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  return Give(stream, new CUstream_st{entered.back(), false});
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* out) { return Give(out, stream->context); }
CUresult cuStreamQuery(CUstream) { return CUDA_ERROR_NOT_READY; }
CUresult cuStreamSynchronize(CUstream stream) { return RunUntil(stream, End(stream)), kOk; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return Enqueue(stream, [event = *event] { RunUntil(event.stream, event.position); });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return entered.empty() ? CUDA_ERROR_INVALID_CONTEXT : Give(event, new CUevent_st{});
}
CUresult cuEventDestroy(CUevent event) { return delete event, kOk; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return *event = {stream, End(stream)}, kOk;
}
CUresult cuEventSynchronize(CUevent event) { return RunUntil(event->stream, event->position), kOk; }
CUresult cuEventQuery(CUevent event) {
  const std::lock_guard lock(mutex);
  return event->stream->done >= event->position ? kOk : CUDA_ERROR_NOT_READY;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return Give(address, Allocate(bytes)); }
CUresult cuMemFree(CUdeviceptr address) {
  return entered.empty() ? CUDA_ERROR_INVALID_CONTEXT : Free((void*)address);
}
CUresult cuMemHostAlloc(void** out, size_t bytes, unsigned) { return Give(out, Allocate(bytes)); }
CUresult cuMemFreeHost(void* memory) { return Free(memory); }
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) { return Give(pool, contexts); }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return kOk; }
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return kOk; }
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
  return mock_device_is_full ? CUDA_ERROR_OUT_OF_MEMORY : Give(address, Allocate(bytes));
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return Enqueue(stream, [=] { Free((void*)address); });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Copy((void*)to, from, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy(to, (void*)from, bytes, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy((void*)to, (void*)from, bytes, stream);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return Enqueue(stream, [=] { std::memset((void*)to, value, bytes); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  *module = new CUmod_st{mock_identify(image)};
  const std::lock_guard lock(mutex);
  return ++mock_modules, kOk;
}
CUresult cuModuleUnload(CUmodule module) {
  module->kernel = -1;
  const std::lock_guard lock(mutex);
  return --mock_modules, kOk;
}
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char*) {
  return Give(out, module);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return kOk; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return Give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return Give(blocks, 16);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  const int kernel = reinterpret_cast<CUmodule>(function)->kernel;
  if (kernel < 0 || entered.empty()) return CUDA_ERROR_INVALID_HANDLE;
  return mock_launch(kernel, config, parameters), kOk;
}

}  // extern "C"
