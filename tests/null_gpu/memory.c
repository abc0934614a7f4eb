/* The card's memory is address space that nothing touches. All devices share one card's worth. */
#include "tests/null_gpu/null_gpu.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OUT_OF_MEMORY = 2 };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_DEVICE = 3 };
/* A page in front of each allocation holds its size. */
enum { PAGE = 4096 };

static atomic_long taken;

static int64_t usable_bytes(void)
{
    return null_gpu_card.memory_bytes - null_gpu_card.context_bytes;
}

bool null_gpu_take(int64_t bytes)
{
    if (atomic_fetch_add(&taken, bytes) + bytes <= usable_bytes())
        return true;
    taken -= bytes;
    return false;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = usable_bytes() - taken;
    *total_bytes = null_gpu_card.memory_bytes;
    return SUCCESS;
}

static void *address_space(int64_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

int cudaMalloc(void **out, int64_t bytes)
{
    if (!null_gpu_take(bytes))
        return OUT_OF_MEMORY;
    int64_t *header = address_space(PAGE + bytes);
    if (!header) {
        null_gpu_take(-bytes);
        return OUT_OF_MEMORY;
    }
    *header = bytes;
    *out = (char *)header + PAGE;
    return SUCCESS;
}

int cudaFree(char *memory)
{
    if (memory) {
        int64_t *header = (int64_t *)(memory - PAGE);
        null_gpu_take(-*header);
        munmap(header, PAGE + *header);
    }
    return SUCCESS;
}

/* For expandable segments, addresses and memory come apart. Memory's handle is its size. */
int cuMemAddressReserve(void **out, int64_t bytes)
{
    *out = address_space(bytes);
    return *out ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemCreate(int64_t *handle, int64_t bytes)
{
    *handle = bytes;
    return null_gpu_take(bytes) ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemRelease(int64_t handle)
{
    null_gpu_take(-handle);
    return SUCCESS;
}

int cudaHostAlloc(void **out, size_t bytes)
{
    *out = calloc(1, bytes);
    return *out ? SUCCESS : OUT_OF_MEMORY;
}

int cudaFreeHost(void *memory)
{
    free(memory);
    return SUCCESS;
}

/* Every pointer is reported as the host's, and not pinned. */
int cudaPointerGetAttributes(int *memory_type)
{
    *memory_type = 0;
    return SUCCESS;
}

/* Small copies are made, so that a seed or a size that is sent to the device can be read back. */
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction)
{
    null_gpu_counts.uploads += direction == HOST_TO_DEVICE;
    null_gpu_counts.launches += direction == DEVICE_TO_DEVICE;
    if (bytes <= PAGE)
        memmove(to, from, bytes);
    return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, int direction)
{
    null_gpu_sync();
    return cudaMemcpyAsync(to, from, bytes, direction);
}
