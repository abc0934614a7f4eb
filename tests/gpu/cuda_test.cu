/* The CUDA kernels on a real device: results, events and bandwidth. It needs nvcc and nothing else:
 *
 *     nvcc -O3 -fmad=false -I. tests/gpu/cuda_test.cu gpu/kernels/cuda.cu base/error.c -o cuda_test
 *     ./cuda_test [--benchmark]
 *
 * Without a device it exits with 77, which test runners report as skipped. */
extern "C" {
#include "gpu/kernels/device.h"
}
#include "gpu/kernels/cuda_threads.h"
#include "tests/gpu/kernel_cases.h"

#include <chrono>
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <vector>

enum { SKIPPED = 77 };

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s, line %d: %s\n", __func__, __LINE__, #condition);                  \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define CUDA(call) REQUIRE((call) == cudaSuccess)

/* Bytes on the host, with a twin on the device. */
struct mirror {
    std::vector<char> host;
    char *device;

    mirror(sp_random *random, size_t bytes, int mask) : host(bytes)
    {
        fill_randomly(random, host.data(), (int64_t)bytes, mask);
        CUDA(cudaMalloc(&device, bytes));
        CUDA(cudaMemcpy(device, host.data(), bytes, cudaMemcpyHostToDevice));
        CUDA(cudaDeviceSynchronize());
    }
    ~mirror()
    {
        cudaFree(device);
    }
    char *on_host(const char *address)
    {
        return host.data() + (address - device);
    }
    bool twins_agree() const
    {
        std::vector<char> found(host.size());
        CUDA(cudaMemcpy(found.data(), device, host.size(), cudaMemcpyDeviceToHost));
        return found == host;
    }
};

/* As the engine waits. */
static void await_kernels(sp_device *gpu)
{
    sp_error error;
    for (const uint64_t ticket = gpu->fence(gpu); gpu->finished(gpu) < ticket;)
        if (!gpu->healthy(gpu, &error)) {
            fprintf(stderr, "%s\n", error.message);
            exit(1);
        }
}

static void many_boxes_are_copied_in_one_call(sp_device *gpu)
{
    enum { BOXES = 1000 }; /* more than one launch takes */
    sp_random random = {1};
    mirror source(&random, BOX_ROOM, 0xff), target(&random, (size_t)BOXES * BOX_ROOM, 0xff);
    std::vector<sp_box_copy> boxes;
    for (size_t i = 0; i < BOXES; i++) {
        const sp_box_copy box = random_box(&random, source.device, target.device + i * BOX_ROOM);
        copy_plainly(&box, box.dims, source.on_host(box.source), target.on_host(box.target));
        boxes.push_back(box);
    }
    gpu->copy(gpu, boxes.data(), BOXES);
    await_kernels(gpu);
    REQUIRE(target.twins_agree());
}

/* kernels_test.c holds the threads' logic on the CPU to known values. */
static void check_reductions(sp_device *gpu, sp_dtype dtype, int element_bytes)
{
    enum { TERMS = 3, ROOM = 1 << 20 };
    sp_random random = {(uint64_t)dtype};
    mirror memory(&random, (TERMS + 1) * ROOM, dtype == SP_BOOL ? 1 : FINITE_MASK);
    for (int trial = 0; trial < 8; trial++) {
        char *first = memory.device + trial / 4 * element_bytes;
        const char *terms[TERMS] = {first, first + ROOM, first + 2 * ROOM};
        sp_reduce reduce = {terms,          TERMS, first + TERMS * ROOM,
                            100003 + trial, dtype, (sp_reduction)(trial % 4)};
        gpu->reduce(gpu, &reduce);
        for (const char *&term : terms)
            term = memory.on_host(term);
        reduce.target = memory.on_host(reduce.target);
        sp_reduce_thread(&reduce, 0, 1);
        await_kernels(gpu);
        REQUIRE(memory.twins_agree());
    }
}

static void reductions_have_the_bits_that_the_cpu_gives(sp_device *gpu)
{
#define CHECK(dtype, stored, ...) check_reductions(gpu, dtype, sizeof(stored));
    SP_REDUCIBLE(CHECK)
}

static __global__ void write_late(int *value)
{
    for (const long long start = clock64(); clock64() - start < 200000000;)
        ;
    *value = 42;
}

static void a_copy_to_staging_waits_for_the_callers_stream_and_event(sp_device *gpu)
{
    int *value, *staged = (int *)gpu->staging(gpu, sizeof *staged, true);
    cudaStream_t writer, other;
    cudaEvent_t written;
    REQUIRE(staged);
    CUDA(cudaMalloc(&value, sizeof *value));
    CUDA(cudaStreamCreateWithFlags(&writer, cudaStreamNonBlocking));
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    CUDA(cudaEventCreate(&written));
    for (const bool by_event : {false, true}) {
        CUDA(cudaMemsetAsync(value, 0, sizeof *value, writer));
        write_late<<<1, 1, 0, writer>>>(value);
        CUDA(cudaEventRecord(written, writer));
        void *mark;
        sp_error error;
        REQUIRE(
            gpu->mark(gpu, by_event ? other : writer, by_event ? written : NULL, &mark, &error));
        gpu->follow(gpu, mark);
        const sp_box_copy box = {(const char *)value, (char *)staged, sizeof *value};
        *staged = 0;
        gpu->copy(gpu, &box, 1);
        await_kernels(gpu);
        REQUIRE(*staged == 42);
    }
}

template <typename Work> static double seconds_each(Work work)
{
    enum { REPEATS = 20 };
    work();
    CUDA(cudaDeviceSynchronize());
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < REPEATS; i++)
        work();
    CUDA(cudaDeviceSynchronize());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           REPEATS;
}

/* 256 MiB in boxes of 1 MiB, as the engine cuts them. The target is 80% of cudaMemcpy. */
static void report_bandwidth(sp_device *gpu)
{
    const int64_t bytes = 256 << 20, box_bytes = 1 << 20;
    char *source, *target;
    CUDA(cudaMalloc(&source, 2 * bytes));
    CUDA(cudaMalloc(&target, bytes));
    CUDA(cudaMemset(source, 0, 2 * bytes));
    const double peer = seconds_each(
        [&] { CUDA(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice)); });
    printf("cudaMemcpy                %7.1f GB/s\n", bytes / peer / 1e9);
    for (const int64_t run : {box_bytes, (int64_t)4096, (int64_t)256}) {
        std::vector<sp_box_copy> boxes;
        for (int64_t at = 0; at < bytes; at += box_bytes)
            boxes.push_back(
                {source + 2 * at, target + at, run, 1, {box_bytes / run}, {2 * run}, {run}});
        const double own = seconds_each([&] { gpu->copy(gpu, boxes.data(), (int)boxes.size()); });
        printf("pack, runs of %7d B    %7.1f GB/s, %3.0f%% of cudaMemcpy\n", (int)run,
               bytes / own / 1e9, 100 * peer / own);
    }
    const char *terms[] = {source, source + bytes};
    const sp_reduce sum = {terms, 2, target, bytes / 4, SP_FLOAT32, SP_SUM};
    const double own = seconds_each([&] { gpu->reduce(gpu, &sum); });
    printf("sum of two float32 terms  %7.1f GB/s, %3.0f%% of cudaMemcpy's traffic\n",
           bytes / own / 1e9, 100 * 1.5 * peer / own);
}

int main(int count, char **arguments)
{
    sp_error error;
    sp_device *gpu = sp_cuda_device_create(0, eventfd(0, EFD_NONBLOCK), &error);
    if (!gpu) {
        printf("%s\n", error.message);
        return error.code == SP_NOT_FOUND ? SKIPPED : 1;
    }
    many_boxes_are_copied_in_one_call(gpu);
    reductions_have_the_bits_that_the_cpu_gives(gpu);
    a_copy_to_staging_waits_for_the_callers_stream_and_event(gpu);
    puts("the kernels' results are right");
    if (count > 1 && strcmp(arguments[1], "--benchmark") == 0)
        report_bandwidth(gpu);
    gpu->destroy(gpu);
    return 0;
}
