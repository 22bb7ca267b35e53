/* Stands in for CUDA in a process that only traces. It describes a GPU that the process does not have.
   Every other call goes to the real runtime, which takes this for the driver, finds it unusable, and fails. */

#include <string.h>

enum { SUCCESS = 0, NO_DEVICE = 100, MOST_GPUS = 16 };

static char properties[4096];
static int properties_size, current;

void set_properties(const char *given, int size) { memcpy(properties, given, properties_size = size); }

int cudaGetDeviceProperties(void *out, int index) {
    memcpy(out, properties, properties_size);
    return properties_size ? SUCCESS : NO_DEVICE;
}
int cudaGetDeviceProperties_v2(void *out, int index) { return cudaGetDeviceProperties(out, index); }

int cudaGetDeviceCount(int *count) { *count = MOST_GPUS; return SUCCESS; }
int cudaGetDevice(int *index) { *index = current; return SUCCESS; }
int cudaSetDevice(int index) { current = index; return SUCCESS; }
int cudaGetLastError(void) { return SUCCESS; }

/* Autograd notes each tensor's stream. */
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = *greatest = 0; return SUCCESS; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return SUCCESS;
}

/* A random generator asks whether a CUDA graph is being recorded. No other output is read if none is. */
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return SUCCESS; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
