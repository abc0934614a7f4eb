/* Streams and events. Work is done as soon as it is launched. */
#include "tests/null_gpu/null_gpu.h"

#include <dlfcn.h>

null_counts null_gpu_counts;

int null_gpu_launch(void)
{
    null_gpu_counts.launches++;
    return SUCCESS;
}

int null_gpu_sync(void)
{
    null_gpu_counts.syncs++;
    return SUCCESS;
}

/* Nobody looks behind a handle, but torch tells streams apart by theirs, and keeps tags in the
 * low bits. */
static int new_handle(uintptr_t *out)
{
    static atomic_uintptr_t made;
    *out = ++made << 12;
    return SUCCESS;
}

int cudaStreamCreateWithPriority(uintptr_t *stream)
{
    return new_handle(stream);
}

int cudaEventCreateWithFlags(uintptr_t *event)
{
    return new_handle(event);
}

int cublasCreate_v2(uintptr_t *handle)
{
    return new_handle(handle);
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

int cudaStreamIsCapturing(uintptr_t stream, int *is_capturing)
{
    *is_capturing = false;
    return SUCCESS;
}

int cudaStreamGetCaptureInfo(uintptr_t stream, int *is_capturing)
{
    return cudaStreamIsCapturing(stream, is_capturing);
}

static int succeed(void)
{
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, int (**function)(void), unsigned version,
                                     unsigned long long flags, int *status)
{
    int (*ours)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, name);
    *function = ours ? ours : succeed;
    if (status)
        *status = SUCCESS;
    return SUCCESS;
}
