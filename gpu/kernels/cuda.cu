/* A CUDA device: launches, streams and staging. The kernels' logic is in cuda_threads.h. */
extern "C" {
#include "gpu/kernels/device.h"
}
#include "gpu/kernels/cuda_threads.h"

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { BLOCK_THREADS = 256, MOST_BLOCKS = 4096, TABLE_BYTES = 256 << 10 };
enum { BOXES_PER_LAUNCH = TABLE_BYTES / sizeof(sp_box_copy) };

struct cuda_device {
    sp_device device;
    int number, wake;
    cudaStream_t stream;
    /* A kernel's boxes or terms. One is enough, since uploads and kernels share the stream. */
    void *table;
    void *pinned_staging, *device_staging;
    uint64_t fenced, finished;
    cudaError_t failure;
};

/* Whether this process has a context on the device. Asking makes none. */
static bool is_in_use(int number)
{
    void *found = NULL;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &found, CUDART_VERSION,
                                     cudaEnableDefault, NULL);
#else
    cudaGetDriverEntryPoint("cuDevicePrimaryCtxGetState", &found, cudaEnableDefault);
#endif
    const auto get_state = (decltype(&cuDevicePrimaryCtxGetState))found;
    unsigned flags;
    int is_active = 0;
    return get_state && get_state(number, &flags, &is_active) == CUDA_SUCCESS && is_active;
}

/* Makes a device current, and then again the thread's own. A thread that has never chosen one, such
 * as the engine's, reports device 0, and going back there would make a context on it. */
struct device_scope {
    int before = -1;
    explicit device_scope(const cuda_device *cuda)
    {
        if (cudaGetDevice(&before) != cudaSuccess || before == cuda->number || !is_in_use(before))
            before = -1;
        cudaSetDevice(cuda->number);
    }
    ~device_scope()
    {
        if (before >= 0)
            cudaSetDevice(before);
    }
};

/* One row of blocks for each box. */
static __global__ void copy_kernel(const sp_box_copy *boxes)
{
    __shared__ sp_box_copy box;
    if (threadIdx.x < sizeof box / sizeof(uint64_t))
        ((uint64_t *)&box)[threadIdx.x] = ((const uint64_t *)&boxes[blockIdx.y])[threadIdx.x];
    __syncthreads();
    sp_copy_thread(&box, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

static __global__ void reduce_kernel(sp_reduce reduce)
{
    sp_reduce_thread(&reduce, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

static bool note(cuda_device *cuda, cudaError_t status)
{
    if (cuda->failure == cudaSuccess)
        cuda->failure = status;
    return cuda->failure == cudaSuccess;
}

static unsigned blocks_for(int64_t items, int per_thread)
{
    const int64_t blocks = items / (BLOCK_THREADS * per_thread) + 1;
    return blocks < MOST_BLOCKS ? (unsigned)blocks : (unsigned)MOST_BLOCKS;
}

/* The source is pageable, so the runtime has read it by the time this returns. */
static bool upload_table(cuda_device *cuda, const void *items, size_t bytes)
{
    return note(cuda,
                cudaMemcpyAsync(cuda->table, items, bytes, cudaMemcpyHostToDevice, cuda->stream));
}

static void copy(sp_device *device, const sp_box_copy *boxes, int count)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    for (; count > 0; boxes += BOXES_PER_LAUNCH, count -= BOXES_PER_LAUNCH) {
        const int rows = count < BOXES_PER_LAUNCH ? count : (int)BOXES_PER_LAUNCH;
        uint32_t most_words = 0;
        for (int i = 0; i < rows; i++)
            most_words = max(most_words, sp_copy_words(&boxes[i], sp_copy_width(&boxes[i])));
        if (!upload_table(cuda, boxes, rows * sizeof *boxes))
            return;
        const dim3 grid(blocks_for(most_words, SP_LOADS_IN_FLIGHT), rows);
        copy_kernel<<<grid, BLOCK_THREADS, 0, cuda->stream>>>((const sp_box_copy *)cuda->table);
        note(cuda, cudaGetLastError());
    }
}

static void reduce(sp_device *device, const sp_reduce *job)
{
    static_assert(SP_MAX_REDUCED_TERMS * sizeof(void *) <= TABLE_BYTES,
                  "the table holds any term list");
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    if (!upload_table(cuda, job->terms, job->term_count * sizeof *job->terms))
        return;
    sp_reduce on_device = *job;
    on_device.terms = (const char *const *)cuda->table;
    reduce_kernel<<<blocks_for(job->elements, 4), BLOCK_THREADS, 0, cuda->stream>>>(on_device);
    note(cuda, cudaGetLastError());
}

/* Under unified addressing, kernels use pinned memory by its host address. */
static char *staging(sp_device *device, size_t bytes, bool for_host)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    void **memory = for_host ? &cuda->pinned_staging : &cuda->device_staging;
    const cudaError_t status =
        for_host ? cudaHostAlloc(memory, bytes, cudaHostAllocMapped) : cudaMalloc(memory, bytes);
    return status == cudaSuccess ? (char *)*memory : NULL;
}

static bool check(cudaError_t status, int number, sp_error *error)
{
    return status == cudaSuccess ||
           sp_fail(error, SP_INTERNAL, "CUDA device %d: %s", number, cudaGetErrorString(status));
}

static void follow(sp_device *device, void *noted)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    note(cuda, cudaStreamWaitEvent(cuda->stream, (cudaEvent_t)noted, 0));
    note(cuda, cudaEventDestroy((cudaEvent_t)noted));
}

/* The caller's stream takes over the wait for the event, which may be recorded again or destroyed
 * before the run's turn comes. */
static bool mark(sp_device *device, void *stream, void *event, void **noted, sp_error *error)
{
    const cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    cudaEvent_t queued;
    if ((event && !check(cudaStreamWaitEvent((cudaStream_t)stream, (cudaEvent_t)event, 0),
                         cuda->number, error)) ||
        !check(cudaEventCreateWithFlags(&queued, cudaEventDisableTiming), cuda->number, error))
        return false;
    if (!check(cudaEventRecord(queued, (cudaStream_t)stream), cuda->number, error)) {
        cudaEventDestroy(queued);
        return false;
    }
    *noted = queued;
    return true;
}

static void CUDART_CB ticket_done(void *device)
{
    cuda_device *cuda = (cuda_device *)device;
    __atomic_fetch_add(&cuda->finished, 1, __ATOMIC_RELEASE);
    eventfd_write(cuda->wake, 1);
}

/* After a failure no ticket is done any more, so nothing unwritten is sent. */
static uint64_t fence(sp_device *device)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    if (cuda->failure == cudaSuccess)
        note(cuda, cudaLaunchHostFunc(cuda->stream, ticket_done, cuda));
    return ++cuda->fenced;
}

static uint64_t finished(sp_device *device)
{
    return __atomic_load_n(&((cuda_device *)device)->finished, __ATOMIC_ACQUIRE);
}

static bool healthy(sp_device *device, sp_error *error)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    const cudaError_t status = cudaStreamQuery(cuda->stream);
    if (status != cudaErrorNotReady)
        note(cuda, status);
    return check(cuda->failure, cuda->number, error);
}

static void drain(sp_device *device)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    note(cuda, cudaStreamSynchronize(cuda->stream));
}

static void destroy(sp_device *device)
{
    cuda_device *cuda = (cuda_device *)device;
    const device_scope scope(cuda);
    if (cuda->stream) {
        cudaStreamSynchronize(cuda->stream);
        cudaStreamDestroy(cuda->stream);
    }
    cudaFree(cuda->table);
    cudaFree(cuda->device_staging);
    cudaFreeHost(cuda->pinned_staging);
    free(cuda);
}

static bool find_device(int number, sp_error *error)
{
    int count = 0; /* without a driver it is left unwritten */
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess)
        return sp_fail(error, SP_NOT_FOUND, "no CUDA device can be used: %s",
                       cudaGetErrorString(status));
    return (number >= 0 && number < count) ||
           sp_fail(error, SP_NOT_FOUND, "no CUDA device %d: there are %d", number, count);
}

/* The highest priority lets a transfer's short kernels pass the model's long ones. */
static bool open_stream(cuda_device *cuda, sp_error *error)
{
    const device_scope scope(cuda);
    int least = 0, greatest = 0;
    note(cuda, cudaDeviceGetStreamPriorityRange(&least, &greatest));
    note(cuda, cudaStreamCreateWithPriority(&cuda->stream, cudaStreamNonBlocking, greatest));
    note(cuda, cudaMalloc(&cuda->table, TABLE_BYTES));
    return check(cuda->failure, cuda->number, error);
}

sp_device *sp_cuda_device_create(int number, int wake, sp_error *error)
{
    if (!find_device(number, error))
        return NULL;
    cuda_device *cuda = (cuda_device *)calloc(1, sizeof *cuda);
    if (!cuda) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    cuda->device = {false, BOXES_PER_LAUNCH, copy,    reduce, staging, mark, follow,
                    fence, finished,         healthy, drain,  destroy};
    cuda->number = number;
    cuda->wake = wake;
    if (open_stream(cuda, error))
        return &cuda->device;
    destroy(&cuda->device);
    return NULL;
}
