/* cuBLAS and cuDNN offer one algorithm for everything, and it needs no workspace. */
#include "tests/null_gpu/null_gpu.h"

typedef const void *opaque;

int cublasLtMatmulAlgoGetHeuristic(opaque handle, opaque product, opaque a, opaque b, opaque c,
                                   opaque d, opaque preference, int wanted, opaque results,
                                   int *found)
{
    *found = 1;
    return SUCCESS;
}

/* The three cudnnConvolution*AlgoPerf_t. */
typedef struct convolution_algorithm {
    int algorithm, status;
    float milliseconds;
    size_t workspace_bytes;
    int is_deterministic, math_type, reserved[3];
} convolution_algorithm;

static int offer(int *found, convolution_algorithm *out)
{
    *found = 1;
    *out = (convolution_algorithm){.is_deterministic = true};
    return SUCCESS;
}

int cudnnGetConvolutionForwardAlgorithm_v7(opaque handle, opaque x, opaque weight, opaque settings,
                                           opaque y, int wanted, int *found,
                                           convolution_algorithm *out)
{
    return offer(found, out);
}

int cudnnGetConvolutionBackwardDataAlgorithm_v7(opaque handle, opaque weight, opaque dy,
                                                opaque settings, opaque dx, int wanted, int *found,
                                                convolution_algorithm *out)
{
    return offer(found, out);
}

int cudnnGetConvolutionBackwardFilterAlgorithm_v7(opaque handle, opaque x, opaque dy,
                                                  opaque settings, opaque dweight, int wanted,
                                                  int *found, convolution_algorithm *out)
{
    return offer(found, out);
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(opaque handle, int mode, int ops,
                                                             opaque x, opaque z, opaque y,
                                                             opaque scale, opaque activation,
                                                             size_t *bytes)
{
    *bytes = 0;
    return SUCCESS;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(opaque handle, int mode, int ops, opaque x,
                                                      opaque y, opaque dy, opaque dz, opaque dx,
                                                      opaque dscale, opaque activation,
                                                      size_t *bytes)
{
    *bytes = 0;
    return SUCCESS;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(opaque handle, int mode, int ops,
                                                         opaque activation, opaque x, size_t *bytes)
{
    *bytes = 0;
    return SUCCESS;
}
