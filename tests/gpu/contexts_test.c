/* Which GPUs the CUDA device makes contexts on. The linker puts these functions in place of CUDA's,
 * where choosing a device makes its context. */
#include "gpu/kernels/device.h"
#include "tests/support/test.h"

#include <pthread.h>

enum { DEVICES = 4, OURS = 3, CALLERS = 1 };

static _Thread_local int current;
static bool has_context[DEVICES];

#define WRAPPED(name, ...)                                                                         \
    int fake_##name(__VA_ARGS__) __asm__("__wrap_cuda" #name);                                     \
    int fake_##name(__VA_ARGS__)
#define SUCCEEDS(name)                                                                             \
    WRAPPED(name, void)                                                                            \
    {                                                                                              \
        return 0;                                                                                  \
    }

WRAPPED(GetDeviceCount, int *count)
{
    *count = DEVICES;
    return 0;
}

WRAPPED(GetDevice, int *number)
{
    *number = current;
    return 0;
}

WRAPPED(SetDevice, int number)
{
    current = number;
    has_context[number] = true;
    return 0;
}

typedef int state_function(int number, unsigned *flags, int *is_active);

static int get_state(int number, unsigned *flags, int *is_active)
{
    *flags = 0;
    *is_active = has_context[number];
    return 0;
}

WRAPPED(GetDriverEntryPoint, const char *name, state_function **function)
{
    *function = strcmp(name, "cuDevicePrimaryCtxGetState") == 0 ? get_state : NULL;
    return 0;
}

WRAPPED(GetDriverEntryPointByVersion, const char *name, state_function **function)
{
    return fake_GetDriverEntryPoint(name, function);
}

SUCCEEDS(DeviceGetStreamPriorityRange)
SUCCEEDS(StreamCreateWithPriority)
SUCCEEDS(Malloc)
SUCCEEDS(Free)
SUCCEEDS(FreeHost)
SUCCEEDS(LaunchHostFunc)
SUCCEEDS(StreamQuery)
SUCCEEDS(StreamSynchronize)

static void *work(void *context)
{
    sp_device *gpu = context;
    gpu->fence(gpu);
    gpu->drain(gpu);
    return current == OURS ? gpu : NULL;
}

static void a_new_thread_stays_on_the_device_and_a_caller_keeps_its_own(void **state)
{
    (void)state;
    sp_error error;
    fake_SetDevice(CALLERS);
    sp_device *gpu = sp_cuda_device_create(OURS, -1, &error);
    assert_ok(gpu, error);
    pthread_t thread;
    void *stayed;
    assert_int_equal(pthread_create(&thread, NULL, work, gpu), 0);
    assert_int_equal(pthread_join(thread, &stayed), 0);
    assert_non_null(stayed);
    gpu->destroy(gpu);
    assert_int_equal(current, CALLERS);
    assert_false(has_context[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_thread_stays_on_the_device_and_a_caller_keeps_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
