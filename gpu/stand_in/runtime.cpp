// The part of CUDA's runtime API that CuPy and PyTorch use.
// NVIDIA's own runtime needs private parts of the driver.

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "device.h"

// The runtime gives a thread without a context that of GPU 0.
#define IN_CONTEXT LOCKED; if (current < 0) make_current(0)
#define TEXT_ENTRY extern "C" __attribute__((visibility("default"))) const char*

TEXT_ENTRY cudaGetErrorName(int status) { return name_of(status); }
TEXT_ENTRY cudaGetErrorString(int) { return "reported by the stand-in GPU"; }
static thread_local int last_error;
ENTRY cudaPeekAtLastError() { return last_error; }
ENTRY cudaGetLastError() { return std::exchange(last_error, OK); }
ENTRY cudaDriverGetVersion(int* version) { return *version = VERSION, OK; }
ENTRY cudaRuntimeGetVersion(int* version) { return *version = VERSION, OK; }

// Devices

ENTRY cudaGetDeviceCount(int* count) { return *count = GPUS, OK; }
ENTRY cudaGetDevice(int* gpu) { return *gpu = std::max(current, 0), OK; }
ENTRY cudaSetDevice(int gpu) { return 0 <= gpu && gpu < GPUS ? (make_current(gpu), OK) : INVALID_DEVICE; }
ENTRY cudaDeviceGetAttribute(int* value, int number, int) { return *value = attribute(number), OK; }
ENTRY cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, OK; }
ENTRY cudaDeviceSynchronize() { IN_CONTEXT; return synchronise_all(); }
ENTRY cudaGetDeviceProperties(char* properties, int) {
    return strncpy(properties, "stand-in", 1000), OK;  // the name comes first, and the rest is 0
}

// Memory

ENTRY cudaMalloc(void** address, size_t size) { IN_CONTEXT; return allocate(address, size); }
ENTRY cudaFree(void* address) { IN_CONTEXT; return release(address); }
ENTRY cudaMemGetInfo(size_t* spare, size_t* total) { IN_CONTEXT; return *spare = *total = CAPACITY, OK; }
ENTRY cudaHostAlloc(void** address, size_t size, unsigned) {
    IN_CONTEXT;
    if (posix_memalign(address, 4096, size)) return OUT_OF_MEMORY;
    counters.most_pinned = std::max(counters.most_pinned, counters.pinned += size);
    return pin(*address, size), OK;
}
// Nothing says that it waits for the copies which use the block, so those fault.
ENTRY cudaFreeHost(void* address) {
    IN_CONTEXT;
    if (const Block* block = block_at((uintptr_t)address)) counters.pinned -= block->size;
    return unpin(address), free(address), OK;
}

struct PointerAttributes { int kind, gpu; void *on_device, *on_host; };
ENTRY cudaPointerGetAttributes(PointerAttributes* attributes, void* address) {
    LOCKED;
    const Block* block = block_at((uintptr_t)address);
    if (!block) *attributes = {0, -2, nullptr, address};
    else if (block->gpu < 0) *attributes = {1, 0, address, address};
    else *attributes = {2, block->gpu, address, nullptr};
    return OK;
}

ENTRY cudaMemcpyAsync(void* target, const void* source, size_t size, int, void* stream) {
    IN_CONTEXT;
    return copy(target, source, size, stream);
}
ENTRY cudaMemcpy(void* target, const void* source, size_t size, int) {
    IN_CONTEXT;
    return blocking_copy(target, source, size);
}
ENTRY cudaMemsetAsync(void* target, int byte, size_t size, void* stream) {
    IN_CONTEXT;
    return fill(target, byte, size, stream);
}
ENTRY cudaMemset(void* target, int byte, size_t size) {
    return cudaMemsetAsync(target, byte, size, nullptr);
}

// Streams and events

ENTRY cudaStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
    IN_CONTEXT;
    return *stream = new_stream(!flags, priority), OK;
}
ENTRY cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -1, OK; }
ENTRY cudaStreamCreateWithFlags(void** stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}
ENTRY cudaStreamCreate(void** stream) { return cudaStreamCreateWithFlags(stream, 0); }
ENTRY cudaStreamDestroy(void* stream) { LOCKED; return destroy_stream(stream); }
ENTRY cudaStreamGetFlags(void* stream, unsigned* flags) {
    IN_CONTEXT;
    return *flags = !stream_of(stream)->is_blocking, OK;
}
ENTRY cudaStreamSynchronize(void* stream) { IN_CONTEXT; return synchronise(stream); }
ENTRY cudaStreamQuery(void* stream) { IN_CONTEXT; return query(stream); }
ENTRY cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
    IN_CONTEXT;
    return wait_for(stream, event);
}
ENTRY cudaEventCreateWithFlags(Event** event, unsigned) { IN_CONTEXT; return *event = new Event, OK; }
ENTRY cudaEventDestroy(Event* event) { LOCKED; return delete event, OK; }
ENTRY cudaEventRecord(Event* event, void* stream) { IN_CONTEXT; return record(event, stream); }
ENTRY cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }
ENTRY cudaEventQuery(Event* event) { LOCKED; return query(event); }
ENTRY cudaEventSynchronize(Event* event) { LOCKED; return synchronise(event); }

// PyTorch's kernels are machine code, which cannot be interpreted. So only its copies work.

ENTRY cudaLaunchKernel() { return last_error = NO_KERNEL_IMAGE; }
ENTRY __cudaLaunchKernel() { return cudaLaunchKernel(); }

// Graphs can be captured, and not launched.

ENTRY cudaStreamBeginCapture(void* stream, int) { IN_CONTEXT; return stream_of(stream)->capture = 1, OK; }
ENTRY cudaStreamIsCapturing(void* stream, int* status) {
    IN_CONTEXT;
    return *status = stream_of(stream)->capture, OK;
}
ENTRY cudaStreamGetCaptureInfo(void* stream, int* status) { return cudaStreamIsCapturing(stream, status); }
ENTRY cudaThreadExchangeStreamCaptureMode() { return OK; }
ENTRY cudaStreamEndCapture(void* stream, void** graph) {
    IN_CONTEXT;
    bool is_sound = stream_of(stream)->capture == 1;
    stream_of(stream)->capture = 0;
    return is_sound ? (*graph = stream, OK) : CAPTURE_INVALIDATED;
}
ENTRY cudaGraphInstantiate(void** executable, void* graph) { return *executable = graph, OK; }
ENTRY cudaGraphDestroy(void*) { return OK; }
ENTRY cudaGraphExecDestroy(void*) { return OK; }
