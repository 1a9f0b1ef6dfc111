// The simulated GPUs that driver.cpp and runtime.cpp both serve.
//
// To add an entry point, write `ENTRY name(parameters) { LOCKED; ... return OK; }` in one of those.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#define ENTRY extern "C" __attribute__((visibility("default"))) int
#define LOCKED std::lock_guard<std::recursive_mutex> guard(the_lock)
#define TRY(call) if (int error = (call)) return error

// The driver and the runtime number these alike.
enum Status {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201, NO_KERNEL_IMAGE = 209, INVALID_HANDLE = 400, NOT_FOUND = 500,
    NOT_READY = 600, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
};
constexpr int GPUS = 2, VERSION = 13000;
constexpr size_t CAPACITY = size_t{64} << 30;

// `Counters` in __init__.py has the same fields.
struct Counters {
    int64_t synchronisations, queries, launches, copies, to_host, to_device, on_device;
    int64_t without_context, ipc_mappings, contexts, allocated, pinned, most_pinned;
};

extern std::recursive_mutex& the_lock;
extern Counters counters;
extern thread_local int current;  // the GPU of this thread's context, or -1

[[noreturn]] void fault(const std::string& what);
const char* name_of(int status);
int attribute(int number);
void make_current(int gpu);

// Memory

struct Block {
    uintptr_t start;
    size_t size;
    int gpu;      // -1 for pinned host memory
    char* bytes;  // where the host can reach it
    int64_t id;
};
const Block* block_at(uintptr_t address);
int allocate(void** address, size_t size);
int release(void* address);
void pin(void* address, size_t size);
void unpin(void* address);
void export_block(const Block& block, void* handle);
int import_block(void** address, const void* handle);
// What a kernel reads or writes. It faults wherever a GPU would.
char* reach(uintptr_t address, size_t size, int gpu, bool is_written);

// Streams

// Its tasks run as late as CUDA allows: only when something waits for them.
struct Stream : std::enable_shared_from_this<Stream> {
    int gpu, priority = 0, capture = 0;  // the last is a cudaStreamCaptureStatus
    bool is_blocking, was_asked = false, is_destroyed = false;
    std::deque<std::function<bool(bool may_block)>> tasks;
    uint64_t done = 0;

    uint64_t end() const { return done + tasks.size(); }
    bool run(uint64_t until, bool may_block);
};
struct Event {
    std::shared_ptr<Stream> stream;
    uint64_t place = 0;
    int gpu = current;
};
Stream* stream_of(void* handle);
void* new_stream(bool is_blocking, int priority);
int destroy_stream(void* handle);
void enqueue(void* stream, std::function<void()> task);
int synchronise(void* stream);
int synchronise(Event* event);
int synchronise_all();
int query(void* stream);
int query(Event* event);
int record(Event* event, void* stream);
int wait_for(void* stream, Event* event);
int copy(void* target, const void* source, size_t size, void* stream);
int blocking_copy(void* target, const void* source, size_t size);
int fill(void* target, int byte, size_t size, void* stream);

// Kernels

struct Kernel;
int find_kernel(Kernel** kernel, const std::string& ptx, const char* name);
int launch(Kernel* kernel, const unsigned* grid, const unsigned* block, void** arguments, void* on);
