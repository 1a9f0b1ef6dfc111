#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <thread>
#include <utility>
#include <vector>

// None is ever destroyed, since MPI and CuPy still call in while the process exits.
std::recursive_mutex& the_lock = *new std::recursive_mutex;
static auto& blocks = *new std::map<uintptr_t, Block>;
static auto& streams = *new std::map<void*, std::shared_ptr<Stream>>;
Counters counters;
thread_local int current = -1;

void fault(const std::string& what) {
    fprintf(stderr, "stand-in GPU: %s\n", what.c_str());
    abort();
}

const char* name_of(int status) {
    switch (status) {
        case OK: return "cudaSuccess";
        case INVALID_VALUE: return "cudaErrorInvalidValue";
        case OUT_OF_MEMORY: return "cudaErrorMemoryAllocation";
        case INVALID_DEVICE: return "cudaErrorInvalidDevice";
        case INVALID_IMAGE: return "cudaErrorInvalidKernelImage";
        case INVALID_CONTEXT: return "cudaErrorDeviceUninitialized";
        case NO_KERNEL_IMAGE: return "cudaErrorNoKernelImageForDevice";
        case INVALID_HANDLE: return "cudaErrorInvalidResourceHandle";
        case NOT_READY: return "cudaErrorNotReady";
        case NOT_SUPPORTED: return "cudaErrorNotSupported";
        case CAPTURE_UNSUPPORTED: return "cudaErrorStreamCaptureUnsupported";
        case CAPTURE_INVALIDATED: return "cudaErrorStreamCaptureInvalidated";
        default: return "cudaErrorUnknown";
    }
}

int attribute(int number) {
    switch (number) {
        case 1: case 2: case 3: return 1024;  // threads of a block
        case 5: return INT32_MAX;             // blocks of a grid
        case 6: case 7: return 65535;
        case 10: return 32;                   // threads of a warp
        case 16: return 132;                  // multiprocessors
        case 19: case 41: return 1;           // it maps host memory, at the same addresses
        case 75: return 9;                    // compute capability
        default: return 0;
    }
}

void make_current(int gpu) {
    current = gpu;
    if (gpu >= 0) counters.contexts |= 1 << gpu;
}

// Device memory is a file that is mapped twice. Programs get the addresses that may not be touched.

constexpr size_t PAGE = 4096, SCRIBBLED = 1 << 20;
static int file;
static char *forbidden, *allowed;
static size_t used;

static void map_memory() {
    if (forbidden) return;
    file = memfd_create("stand-in GPU", MFD_CLOEXEC);
    if (ftruncate(file, CAPACITY)) fault("no room for device memory");
    forbidden = (char*)mmap(nullptr, CAPACITY, PROT_NONE, MAP_SHARED, file, 0);
    allowed = (char*)mmap(nullptr, CAPACITY, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static void add_block(void* start, size_t size, int gpu, char* bytes) {
    static int64_t id;
    blocks[(uintptr_t)start] = {(uintptr_t)start, size, gpu, bytes, ++id};
}

const Block* block_at(uintptr_t address) {
    auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    const Block& block = (--after)->second;
    return address < block.start + block.size ? &block : nullptr;
}

static bool is_on_gpu(uintptr_t address) {
    const Block* block = block_at(address);
    return block && block->gpu >= 0;
}

int allocate(void** address, size_t size) {
    map_memory();
    if (size + PAGE > CAPACITY - used) return OUT_OF_MEMORY;
    add_block(*address = forbidden + used, size, current, allowed + used);
    memset(allowed + used, 0xA5, std::min(size, SCRIBBLED));
    used += (size / PAGE + 1) * PAGE;
    counters.allocated += size;
    return OK;
}

int release(void* address) {
    const Block* block = block_at((uintptr_t)address);
    if (!block) return address ? INVALID_VALUE : OK;
    synchronise_all();
    size_t offset = (char*)address - forbidden;
    if (offset < CAPACITY)
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, block->size);
    blocks.erase(block->start);
    return OK;
}

void pin(void* address, size_t size) { add_block(address, size, -1, (char*)address); }
void unpin(void* address) { blocks.erase((uintptr_t)address); }

struct Exported { int64_t pid, file, offset, size; };

void export_block(const Block& block, void* handle) {
    Exported exported{getpid(), file, block.bytes - allowed, (int64_t)block.size};
    memcpy(memset(handle, 0, 64), &exported, sizeof exported);
}

int import_block(void** address, const void* handle) {
    auto [pid, theirs, offset, size] = *(const Exported*)handle;
    int own = open(("/proc/" + std::to_string(pid) + "/fd/" + std::to_string(theirs)).c_str(), O_RDWR);
    if (own < 0) return INVALID_HANDLE;
    *address = mmap(nullptr, size, PROT_NONE, MAP_SHARED, own, offset);
    void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, own, offset);
    add_block(*address, size, current, (char*)bytes);
    close(own);
    counters.ipc_mappings++;
    return OK;
}

static char* bytes_at(uintptr_t address, size_t size) {
    const Block* block = block_at(address);
    if (!block || address + size > block->start + block->size)
        fault("access to " + std::to_string(size) + " bytes outside device and pinned memory");
    return block->bytes + (address - block->start);
}

char* reach(uintptr_t address, size_t size, int gpu, bool is_written) {
    if (address % size) fault("a kernel used a misaligned address");
    char* bytes = bytes_at(address, size);
    int owner = block_at(address)->gpu;
    if (owner >= 0 && owner != gpu) fault("a kernel used the memory of another GPU");
    if (owner < 0) (is_written ? counters.to_host : counters.to_device) += size;
    else if (is_written) counters.on_device += size;
    return bytes;
}

// Streams

bool Stream::run(uint64_t until, bool may_block) {
    for (; done < until; done++) {
        if (!tasks.front()(may_block)) return false;
        tasks.pop_front();
    }
    was_asked = false;
    return true;
}

static std::shared_ptr<Stream> make_stream(bool is_blocking) {
    auto stream = std::make_shared<Stream>();
    stream->gpu = current, stream->is_blocking = is_blocking;
    return streams[stream.get()] = stream;
}

static Stream* default_stream(bool is_per_thread) {
    static Stream* legacy[GPUS];
    static thread_local Stream* own[GPUS];
    Stream*& stream = (is_per_thread ? own : legacy)[current];
    return stream ? stream : stream = make_stream(true).get();
}

Stream* stream_of(void* handle) {
    if ((uintptr_t)handle <= 2) return default_stream((uintptr_t)handle == 2);
    if (!streams.count(handle) || ((Stream*)handle)->is_destroyed)
        fault("a stream was used that does not exist");
    return (Stream*)handle;
}

void* new_stream(bool is_blocking, int priority) {
    auto stream = make_stream(is_blocking);
    stream->priority = priority;
    return stream.get();
}

// It returns at once. Work that is still queued runs when something waits for it.
int destroy_stream(void* handle) {
    Stream* stream = stream_of(handle);
    stream->is_destroyed = true;
    if (stream->tasks.empty()) streams.erase(handle);
    return OK;
}

static void follow(Stream* stream, Stream* other, uint64_t place) {
    if (other == stream || other->done >= place) return;
    stream->tasks.push_back([first = other->shared_from_this(), place](bool may_block) {
        return first->done >= place || first->run(place, may_block);
    });
}

// The legacy default stream and the blocking streams of its GPU wait for each other.
static Stream* in_order(void* handle) {
    Stream *stream = stream_of(handle), *legacy = default_stream(false);
    if (stream == legacy) {
        for (auto& [_, other] : streams)
            if (other->is_blocking && other->gpu == current) follow(stream, other.get(), other->end());
    } else if (stream->is_blocking && stream->gpu == current) {
        follow(stream, legacy, legacy->end());
    }
    return stream;
}

void enqueue(void* handle, std::function<void()> task) {
    if (stream_of(handle)->capture) return;  // graphs are never launched
    in_order(handle)->tasks.push_back([task = std::move(task)](bool) { return task(), true; });
}

static int refuse_capture(Stream* stream) {
    if (stream->capture) stream->capture = 2;
    return stream->capture ? CAPTURE_UNSUPPORTED : OK;
}

int synchronise(void* handle) {
    TRY(refuse_capture(stream_of(handle)));
    Stream* stream = in_order(handle);
    counters.synchronisations++;
    stream->run(stream->end(), true);
    return OK;
}

int synchronise(Event* event) {
    counters.synchronisations++;
    if (event->stream) event->stream->run(event->place, true);
    return OK;
}

int synchronise_all() {
    counters.synchronisations++;
    for (auto& [_, stream] : streams) stream->run(stream->end(), true);
    return OK;
}

// Work is never done the first time that it is asked about.
static int ask(Stream* stream, uint64_t place) {
    counters.queries++;
    if (!stream || stream->done >= place) return OK;
    if (!stream->was_asked) return stream->was_asked = true, NOT_READY;
    return stream->run(place, false) ? OK : NOT_READY;
}

int query(void* handle) {
    Stream* stream = stream_of(handle);
    TRY(refuse_capture(stream));
    return ask(stream, stream->end());
}

int query(Event* event) { return ask(event->stream.get(), event->place); }

int record(Event* event, void* handle) {
    Stream* stream = in_order(handle);
    if (event->gpu != stream->gpu) return INVALID_HANDLE;
    event->stream = stream->shared_from_this(), event->place = stream->end();
    return OK;
}

int wait_for(void* handle, Event* event) {
    TRY(refuse_capture(stream_of(handle)));
    if (event->stream) follow(in_order(handle), event->stream.get(), event->place);
    return OK;
}

static bool refuses_copy;

// Pageable memory is only known by its address, so a late copy may find it freed or changed.
static char* on_host(uintptr_t address, size_t size, bool is_pageable) {
    return is_pageable ? (char*)address : bytes_at(address, size);
}

// CUDA says only that a copy to or from pageable memory *might* block, so this one never does.
int copy(void* target, const void* source, size_t size, void* stream) {
    if (std::exchange(refuses_copy, false)) return INVALID_VALUE;
    if (!size) return OK;
    uintptr_t to = (uintptr_t)target, from = (uintptr_t)source;
    bool to_gpu = is_on_gpu(to), from_gpu = is_on_gpu(from);
    counters.copies++;
    if (to_gpu || from_gpu)
        (!to_gpu ? counters.to_host : from_gpu ? counters.on_device : counters.to_device) += size;
    if (to < from + size && from < to + size) fault("the two ends of a copy overlap");
    enqueue(stream, [=, to_pageable = !block_at(to), from_pageable = !block_at(from)] {
        memcpy(on_host(to, size, to_pageable), on_host(from, size, from_pageable), size);
    });
    return to_gpu || from_gpu ? OK : synchronise(stream);
}

// That of cudaMemcpy, which promises less than its name: only that the host's side is done.
int blocking_copy(void* target, const void* source, size_t size) {
    uintptr_t to = (uintptr_t)target, from = (uintptr_t)source;
    if (is_on_gpu(to) && !block_at(from) && size) {
        TRY(synchronise((void*)nullptr));
        auto staged = std::make_shared<std::string>((const char*)source, size);
        TRY(copy(target, staged->data(), size, nullptr));
        return enqueue(nullptr, [staged] {}), OK;
    }
    TRY(copy(target, source, size, nullptr));
    return is_on_gpu(to) && is_on_gpu(from) ? OK : synchronise((void*)nullptr);
}

int fill(void* target, int byte, size_t size, void* stream) {
    if (size) enqueue(stream, [=] { memset(bytes_at((uintptr_t)target, size), byte, size); });
    return OK;
}

// For the tests

ENTRY standInCounters(Counters** address) { return *address = &counters, OK; }

ENTRY standInRefuseNextCopy() { return refuses_copy = true, OK; }

// Holds a stream up, as a long kernel would.
ENTRY standInDelay(void* handle, double seconds) {
    LOCKED;
    make_current(std::max(current, 0));
    auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    in_order(handle)->tasks.push_back([end](bool may_block) {
        if (may_block) std::this_thread::sleep_until(end);
        return std::chrono::steady_clock::now() >= end;
    });
    return OK;
}

static int releases;

// Holds a stream up until the next release, or until the host blocks on it. No clock is involved.
ENTRY standInHold(void* handle) {
    LOCKED;
    make_current(std::max(current, 0));
    in_order(handle)->tasks.push_back([before = releases](bool may_block) {
        return may_block || releases > before;
    });
    return OK;
}
ENTRY standInRelease() { LOCKED; return releases++, OK; }

// Lets the host touch device memory, so that any MPI can play one that takes it in every call.
ENTRY standInExpose(int is_exposed) {
    LOCKED;
    map_memory();
    return mprotect(forbidden, CAPACITY, is_exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}
