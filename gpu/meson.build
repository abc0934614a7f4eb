# The kernels are worth optimising even in a debug build: tests move real amounts of data.
# With a sanitizer that takes most of a minute, and vectorises nothing.
kernel_options = get_option('b_sanitize') == 'none' ? ['optimization=3'] : []
cpu_kernels_lib = static_library('sp_cpu_kernels', files('kernels/cpu.c', 'kernels/cpu_reduce.c'),
  dependencies: base_dep, gnu_symbol_visibility: 'hidden', override_options: kernel_options)

# nvcc is called directly, so that C compiler options (sanitizers, warnings) never reach it.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
# A machine's nvcc often cannot use a conda environment's compiler.
if nvcc.found() and get_option('cuda').auto()
  nvcc_trial = run_command(nvcc, '-E', '-x', 'cu', '/dev/null', '-o', '/dev/null', check: false)
  if nvcc_trial.returncode() != 0
    warning('no CUDA kernels are built, since nvcc cannot compile:\n' + nvcc_trial.stderr())
    nvcc = find_program('nvcc', required: get_option('cuda').disable_auto_if(true))
  endif
endif
if nvcc.found()
  nvcc_command = [nvcc, '-O3', '-fmad=false', '-I', meson.project_source_root(),
    '-gencode', 'arch=compute_80,code=sm_80', '-gencode', 'arch=compute_90,code=[sm_90,compute_90]']
  cuda_kernels = custom_target('cuda_kernels', input: 'kernels/cuda.cu', output: 'cuda.o',
    depfile: 'cuda.d', command: [nvcc_command, '-MD', '-MF', '@DEPFILE@', '-Xcompiler',
      '-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics', '-c', '@INPUT@', '-o',
      '@OUTPUT@'])
  # The runtime is linked statically and looks for the driver only when a device is asked for.
  nvcc_path = run_command('realpath', nvcc.full_path(), check: true).stdout().strip()
  cuda_root = import('fs').parent(nvcc_path) / '..'
  cuda_libraries = [cc.find_library('cudart_static', dirs: [cuda_root / 'lib64', cuda_root / 'lib']),
    cc.find_library('rt')]
else
  cuda_kernels = files('kernels/no_cuda.c')
  cuda_libraries = []
endif

# UCX is loaded at run time (see engine/ucx.h), and gRPC not at all: Python brings its own.
engine_external = [messages_dep, cuda_libraries, dependency('dl'),
  dependency('ucx', version: '>=1.13').partial_dependency(compile_args: true, includes: true)]
engine_static_lib = static_library('sp_engine', cuda_kernels,
  files('engine/engine.c', 'engine/executor.c', 'engine/fabric.c', 'engine/file_boxes.c',
    'engine/folders.c', 'engine/job_files.c', 'engine/moves.c', 'engine/schedule.c', 'engine/ucx.c'),
  link_with: cpu_kernels_lib, dependencies: engine_external, gnu_symbol_visibility: 'hidden')
engine_dep = declare_dependency(link_with: engine_static_lib, dependencies: engine_external)

engine_lib = shared_library('shardplan-engine', link_whole: engine_static_lib,
  dependencies: engine_external, soversion: 0, install: true,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map')
install_headers('shardplan-engine.h')

worker_lib = static_library('sp_worker',
  files('worker/duty.c', 'worker/share.c', 'worker/worker.c'),
  dependencies: [engine_dep, rpc_dep])
worker_dep = declare_dependency(link_with: worker_lib, dependencies: [engine_dep, rpc_dep])
