/* What the card says of itself. */
#include "tests/null_gpu/null_gpu.h"

#include <string.h>

enum {
    CUDA_VERSION = 13000,
    INVALID_DEVICE = 101,
    /* An H100's. They shape grids and the scratch of reductions. */
    PROCESSORS = 132,
    WARP = 32,
    BLOCK_THREADS = 1024,
    PROCESSOR_THREADS = 2048,
    REGISTERS = 1 << 16,
    BLOCK_SHARED_BYTES = 48 << 10,
    MOST_SHARED_BYTES = 227 << 10,
};

/* cudaDeviceProp, with what nobody here reads left as gaps. */
typedef struct properties {
    char name[256];
    char identity[32];
    size_t memory, block_shared_bytes;
    int block_registers, warp;
    size_t pitch;
    int block_threads, block_extents[3], grid_extents[3];
    size_t constant_bytes;
    int major, minor;
    size_t texture_alignments[2];
    int processors;
    char textures[200];
    int unified_addressing, bus_width, l2_bytes, persisting_l2_bytes, processor_threads;
    char features[16];
    size_t processor_shared_bytes;
    int processor_registers;
    char managed_memory[36];
    size_t most_shared_bytes;
    char host_access[8];
    int processor_blocks;
    char rest[316];
} properties;

_Static_assert(sizeof(properties) == 1008 && offsetof(properties, processor_blocks) == 688,
               "the layout of CUDA 13");

null_card null_gpu_card;
static _Thread_local int current_device;

int cudaGetDeviceCount(int *count)
{
    *count = null_gpu_card.device_count;
    return SUCCESS;
}

int cudaGetDevice(int *device)
{
    *device = current_device;
    return SUCCESS;
}

int cudaSetDevice(int device)
{
    if (device < 0 || device >= null_gpu_card.device_count)
        return INVALID_DEVICE;
    current_device = device;
    return SUCCESS;
}

int cudaRuntimeGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return SUCCESS;
}

int cudaDriverGetVersion(int *version)
{
    return cudaRuntimeGetVersion(version);
}

int cudaGetDeviceProperties(properties *out, int device)
{
    *out = (properties){
        .memory = null_gpu_card.memory_bytes,
        .major = null_gpu_card.major,
        .minor = null_gpu_card.minor,
        .processors = PROCESSORS,
        .warp = WARP,
        .block_threads = BLOCK_THREADS,
        .block_extents = {BLOCK_THREADS, BLOCK_THREADS, 64},
        .grid_extents = {INT32_MAX, UINT16_MAX, UINT16_MAX},
        .block_registers = REGISTERS,
        .block_shared_bytes = BLOCK_SHARED_BYTES,
        .most_shared_bytes = MOST_SHARED_BYTES,
        .processor_threads = PROCESSOR_THREADS,
        .processor_blocks = 32,
        .processor_registers = REGISTERS,
        .processor_shared_bytes = MOST_SHARED_BYTES + 1024,
        .l2_bytes = 50 << 20,
        .unified_addressing = true,
    };
    memcpy(out->name, null_gpu_card.name, sizeof out->name);
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device)
{
    properties card;
    cudaGetDeviceProperties(&card, device);
    /* By cudaDeviceAttr. */
    const int known[] = {
        [1] = card.block_threads,
        [5] = card.grid_extents[0],
        [8] = (int)card.block_shared_bytes,
        [10] = card.warp,
        [16] = card.processors,
        [39] = card.processor_threads,
        [75] = card.major,
        [76] = card.minor,
        [81] = (int)card.processor_shared_bytes,
        [97] = (int)card.most_shared_bytes,
    };
    *value = (size_t)attribute < sizeof known / sizeof *known ? known[attribute] : 0;
    return SUCCESS;
}

/* The start of cudaFuncAttributes. */
typedef struct kernel_attributes {
    size_t shared_bytes, constant_bytes, local_bytes;
    int block_threads, registers, ptx_version, binary_version;
} kernel_attributes;

int cudaFuncGetAttributes(kernel_attributes *out, const void *kernel)
{
    const int architecture = null_gpu_card.major * 10 + null_gpu_card.minor;
    *out = (kernel_attributes){.block_threads = BLOCK_THREADS,
                               .registers = REGISTERS / PROCESSOR_THREADS,
                               .ptx_version = architecture,
                               .binary_version = architecture};
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks)
{
    *blocks = PROCESSOR_THREADS / BLOCK_THREADS;
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks)
{
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active)
{
    *flags = 0;
    *is_active = true;
    return SUCCESS;
}

int cuCtxGetCurrent(void **context)
{
    *context = &null_gpu_card;
    return SUCCESS;
}
