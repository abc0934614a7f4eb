/* Stands in for cuda.cu where there is no nvcc. */
#include "gpu/kernels/device.h"

sp_device *sp_cuda_device_create(int number, int wake, sp_error *error)
{
    (void)wake;
    sp_error_set(error, SP_UNSUPPORTED,
                 "CUDA device %d: this engine was built without CUDA; build again with nvcc on "
                 "the PATH",
                 number);
    return NULL;
}
