/* What UCX's cuda_copy transport asks of the CUDA driver and of NVML, for the simulated GPU's
 * memory. Copies are done at once. The numbers are those of cuda.h. */
#include "tests/gpu/simulated_gpu.h"

#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { SUCCESS, INVALID_VALUE, NOT_FOUND = 500 };
enum { CONTEXT_ATTRIBUTE = 1, MEMORY_TYPE_ATTRIBUTE = 2, ON_HOST = 1, ON_DEVICE = 2 };

static int the_context;

#define ANSWERS(name, type, value)                                                                 \
    int name(__typeof__(type) *out)                                                                \
    {                                                                                              \
        *out = (value);                                                                            \
        return SUCCESS;                                                                            \
    }
#define RETURNS(name, status)                                                                      \
    int name(void)                                                                                 \
    {                                                                                              \
        return (status);                                                                           \
    }

ANSWERS(cuDeviceGetCount, int, 1)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDeviceGetAttribute, int, 0)
ANSWERS(cuDeviceGetName, char, 0)
ANSWERS(cuDeviceTotalMem_v2, size_t, (size_t)1 << 36)
ANSWERS(cuDevicePrimaryCtxRetain, void *, &the_context)
ANSWERS(cuCtxGetCurrent, void *, &the_context)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuStreamCreate, void *, &the_context)
ANSWERS(cuEventCreate, void *, &the_context)
RETURNS(cuInit, SUCCESS)
RETURNS(cuCtxPushCurrent_v2, SUCCESS)
RETURNS(cuCtxPopCurrent_v2, SUCCESS)
RETURNS(cuDeviceGetUuid_v2, SUCCESS)
RETURNS(cuDevicePrimaryCtxRelease_v2, SUCCESS)
RETURNS(cuEventDestroy_v2, SUCCESS)
RETURNS(cuEventQuery, SUCCESS)
RETURNS(cuEventRecord, SUCCESS)
RETURNS(cuMemHostRegister_v2, SUCCESS)
RETURNS(cuMemHostUnregister, SUCCESS)
RETURNS(cuPointerSetAttribute, SUCCESS)
RETURNS(cuStreamDestroy_v2, SUCCESS)
RETURNS(cuStreamSynchronize, SUCCESS)
RETURNS(cuGetProcAddress_v2, NOT_FOUND)
RETURNS(cuMemGetAllocationGranularity, INVALID_VALUE)
RETURNS(cuMemRetainAllocationHandle, INVALID_VALUE)

int cuGetErrorString(int status, const char **text)
{
    (void)status;
    *text = "the simulated driver refuses";
    return SUCCESS;
}

int cuCtxGetId(void *context, unsigned long long *id)
{
    (void)context;
    *id = 1;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active)
{
    (void)device;
    *flags = 0;
    *is_active = 1;
    return SUCCESS;
}

int cuPointerGetAttribute(void *out, int attribute, const void *address)
{
    if (attribute == CONTEXT_ATTRIBUTE)
        *(void **)out = &the_context;
    else if (attribute == MEMORY_TYPE_ATTRIBUTE)
        *(int *)out = behind(address) == address ? ON_HOST : ON_DEVICE;
    else
        *(int *)out = 0;
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **outs, const void *address)
{
    for (unsigned i = 0; i < count; i++)
        cuPointerGetAttribute(outs[i], attributes[i], address);
    return SUCCESS;
}

int cuMemAlloc_v2(void **out, size_t bytes)
{
    *out = on_simulated_gpu(malloc(bytes));
    return SUCCESS;
}

int cuMemFree_v2(void *memory)
{
    free(behind(memory));
    return SUCCESS;
}

/* All of the device's memory is one allocation. */
int cuMemGetAddressRange_v2(void **start, size_t *bytes)
{
    *start = on_simulated_gpu(NULL);
    *bytes = (size_t)1 << 48;
    return SUCCESS;
}

int cuMemcpyAsync(void *target, const void *source, size_t bytes)
{
    memcpy(behind(target), behind(source), bytes);
    return SUCCESS;
}

int cuStreamAddCallback(void *stream, void (*callback)(void *, int, void *), void *context)
{
    callback(stream, SUCCESS, context);
    return SUCCESS;
}
