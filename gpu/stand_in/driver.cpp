// The part of CUDA's driver API that CuPy, Open MPI and mpicoll use.

#include <cstdio>
#include <vector>

#include "device.h"

// Unlike the runtime, the driver gives no thread a context.
#define IN_CONTEXT LOCKED; if (current < 0) return counters.without_context++, INVALID_CONTEXT

static char contexts[GPUS];
static thread_local std::vector<int> pushed;
static void* context_of(int gpu) { return gpu < 0 ? nullptr : contexts + gpu; }
static int gpu_of(void* context) { return context ? (char*)context - contexts : -1; }

ENTRY cuInit(unsigned) { return OK; }
ENTRY cuDriverGetVersion(int* version) { return *version = VERSION, OK; }
ENTRY cuGetExportTable(void** table) { return *table = nullptr, NOT_FOUND; }  // NVRTC asks
ENTRY cuGetErrorName(int status, const char** name) { return *name = name_of(status), OK; }
ENTRY cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

// Devices and contexts

ENTRY cuDeviceGetCount(int* count) { return *count = GPUS, OK; }
ENTRY cuDeviceGet(int* device, int gpu) { return *device = gpu, gpu < GPUS ? OK : INVALID_DEVICE; }
ENTRY cuDeviceGetAttribute(int* value, int number, int) { return *value = attribute(number), OK; }
ENTRY cuDeviceCanAccessPeer(int* can, int, int) { return *can = 1, OK; }
ENTRY cuDeviceGetPCIBusId(char* id, int room, int gpu) {
    return snprintf(id, room, "0000:%02x:00.0", gpu), OK;
}
ENTRY cuDevicePrimaryCtxRetain(void** context, int gpu) {
    return counters.contexts |= 1 << gpu, *context = context_of(gpu), OK;
}
ENTRY cuDevicePrimaryCtxRelease_v2(int) { return OK; }
ENTRY cuDevicePrimaryCtxGetState(int gpu, unsigned* flags, int* is_active) {
    return *flags = 0, *is_active = counters.contexts >> gpu & 1, OK;
}
ENTRY cuCtxGetCurrent(void** context) { return *context = context_of(current), OK; }
ENTRY cuCtxSetCurrent(void* context) { return make_current(gpu_of(context)), OK; }
ENTRY cuCtxGetDevice(int* gpu) { IN_CONTEXT; return *gpu = current, OK; }
ENTRY cuCtxPushCurrent_v2(void* context) { return pushed.push_back(current), cuCtxSetCurrent(context); }
ENTRY cuCtxPopCurrent_v2(void** context) {
    if (pushed.empty()) return INVALID_CONTEXT;
    if (context) *context = context_of(current);
    return current = pushed.back(), pushed.pop_back(), OK;
}

// Memory

ENTRY cuMemAlloc_v2(void** address, size_t size) { IN_CONTEXT; return allocate(address, size); }
ENTRY cuMemFree_v2(void* address) { IN_CONTEXT; return release(address); }
ENTRY cuMemHostRegister_v2(void* address, size_t size, unsigned) {
    IN_CONTEXT;
    return pin(address, size), OK;
}
ENTRY cuMemHostUnregister(void* address) { IN_CONTEXT; return unpin(address), OK; }
ENTRY cuMemcpyAsync(void* target, const void* source, size_t size, void* stream) {
    IN_CONTEXT;
    return copy(target, source, size, stream);
}
ENTRY cuMemcpy(void* target, const void* source, size_t size) {
    IN_CONTEXT;
    return blocking_copy(target, source, size);
}
ENTRY cuMemGetAddressRange_v2(uintptr_t* start, size_t* size, uintptr_t address) {
    IN_CONTEXT;
    const Block* block = block_at(address);
    return block ? (*start = block->start, *size = block->size, OK) : NOT_FOUND;
}

static void describe(void* value, int number, const Block* block) {
    bool is_device = block && block->gpu >= 0;
    switch (number) {
        case 1: *(void**)value = block ? context_of(std::max(block->gpu, 0)) : nullptr; break;
        case 2: *(unsigned*)value = is_device ? 2 : block != nullptr; break;  // the kind of memory
        case 7: *(int64_t*)value = block ? block->id : 0; break;
        case 8: *(unsigned*)value = 0; break;  // whether it is managed
        case 9: *(int*)value = is_device ? block->gpu : -2; break;
        case 17: *(void**)value = nullptr; break;  // its pool
        default: fault("no pointer attribute " + std::to_string(number));
    }
}
ENTRY cuPointerGetAttribute(void* value, int number, uintptr_t address) {
    LOCKED;
    const Block* block = block_at(address);
    return block ? (describe(value, number, block), OK) : INVALID_VALUE;
}
ENTRY cuPointerGetAttributes(unsigned count, int* numbers, void** values, uintptr_t address) {
    LOCKED;
    for (unsigned at = 0; at < count; at++) describe(values[at], numbers[at], block_at(address));
    return OK;
}
ENTRY cuPointerSetAttribute(const void*, int, uintptr_t) { return OK; }

// There is no memory from cuMemCreate or from the driver's pools.
ENTRY cuMemRetainAllocationHandle() { return INVALID_VALUE; }
ENTRY cuMemGetAllocationPropertiesFromHandle() { return INVALID_VALUE; }
ENTRY cuMemGetAccess() { return INVALID_VALUE; }
ENTRY cuMemPoolGetAccess() { return INVALID_VALUE; }
ENTRY cuMemRelease() { return INVALID_VALUE; }

struct IpcHandle { char bytes[64]; };
ENTRY cuIpcGetMemHandle(IpcHandle* handle, uintptr_t address) {
    IN_CONTEXT;
    const Block* block = block_at(address);
    return block ? (export_block(*block, handle), OK) : INVALID_VALUE;
}
ENTRY cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned) {
    IN_CONTEXT;
    return import_block(address, &handle);
}
ENTRY cuIpcOpenMemHandle(void** address, IpcHandle handle, unsigned flags) {  // Open MPI 4's
    return cuIpcOpenMemHandle_v2(address, handle, flags);
}
ENTRY cuIpcCloseMemHandle(void* address) { IN_CONTEXT; return release(address); }
ENTRY cuIpcGetEventHandle(IpcHandle* handle, Event*) { IN_CONTEXT; return *handle = {}, OK; }
ENTRY cuIpcOpenEventHandle() { return NOT_SUPPORTED; }

// Streams and events

ENTRY cuStreamCreate(void** stream, unsigned flags) {
    IN_CONTEXT;
    return *stream = new_stream(!flags, 0), OK;
}
ENTRY cuStreamDestroy_v2(void* stream) { LOCKED; return destroy_stream(stream); }
ENTRY cuStreamSynchronize(void* stream) { IN_CONTEXT; return synchronise(stream); }
ENTRY cuStreamGetCtx(void* stream, void** context) {
    IN_CONTEXT;
    return *context = context_of(stream_of(stream)->gpu), OK;
}
ENTRY cuEventCreate(Event** event, unsigned) { IN_CONTEXT; return *event = new Event, OK; }
ENTRY cuEventDestroy_v2(Event* event) { LOCKED; return delete event, OK; }
ENTRY cuEventRecord(Event* event, void* stream) { IN_CONTEXT; return record(event, stream); }
ENTRY cuEventQuery(Event* event) { LOCKED; return query(event); }
ENTRY cuEventSynchronize(Event* event) { LOCKED; return synchronise(event); }
ENTRY cuStreamWaitEvent(void* stream, Event* event, unsigned) { IN_CONTEXT; return wait_for(stream, event); }
ENTRY cuStreamIsCapturing(void* stream, int* status) {
    IN_CONTEXT;
    return *status = stream_of(stream)->capture, OK;
}
ENTRY cuThreadExchangeStreamCaptureMode(int*) { return OK; }

// Kernels

ENTRY cuModuleLoadData(std::string** module, const char* image) {
    IN_CONTEXT;
    return *image == 0x7F ? INVALID_IMAGE : (*module = new std::string(image), OK);  // PTX only
}
ENTRY cuModuleUnload(std::string* module) { return delete module, OK; }
ENTRY cuModuleGetFunction(Kernel** kernel, std::string* module, const char* name) {
    IN_CONTEXT;
    return find_kernel(kernel, *module, name);
}
ENTRY cuLaunchKernel(Kernel* kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                     unsigned bz, unsigned, void* stream, void** arguments, void**) {
    IN_CONTEXT;
    unsigned grid[] = {gx, gy, gz}, block[] = {bx, by, bz};
    return launch(kernel, grid, block, arguments, stream);
}
