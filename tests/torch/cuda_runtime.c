// What PyTorch asks of CUDA's runtime beyond CuPy. It is preloaded before gpu/stand_in.
// PyTorch's kernels are machine code, which the stand-in cannot run, so only its copies work.

enum { OK = 0, NO_KERNEL_IMAGE = 209 };
static __thread int last_error;

int cudaLaunchKernel() { return last_error = NO_KERNEL_IMAGE; }
int __cudaLaunchKernel() { return last_error = NO_KERNEL_IMAGE; }
int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() {
    int error = last_error;
    return last_error = OK, error;
}

int cudaThreadExchangeStreamCaptureMode() { return OK; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    return *least = 0, *greatest = -1, OK;
}

int cudaEventRecord(void* event, void* stream);
int cudaEventRecordWithFlags(void* event, void* stream) { return cudaEventRecord(event, stream); }
int cudaStreamIsCapturing(void* stream, int* status);
int cudaStreamGetCaptureInfo(void* stream, int* status) {
    return cudaStreamIsCapturing(stream, status);
}
