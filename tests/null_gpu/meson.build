# For the compiler's warnings and the linters: library.py builds what the tests load.
# A function declares its parameters only as far as the last one that it reads.
static_library('null_gpu', 'algorithms.c', 'device.c', 'memory.c', 'nccl.c', 'streams.c',
  include_directories: root_include, c_args: ['-Wno-missing-prototypes', '-Wno-unused-parameter'])
