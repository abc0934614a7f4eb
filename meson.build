project('shardplan', 'c', version: '0.1.0', license: 'Apache-2.0', meson_version: '>=1.0',
  default_options: ['c_std=c17', 'warning_level=2', 'buildtype=release'])

cc = meson.get_compiler('c')
# No fused multiply-add behind our back: one request gives one plan on every processor.
add_project_arguments('-D_GNU_SOURCE', '-DSP_VERSION="@0@"'.format(meson.project_version()),
  '-ffp-contract=off', '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
  '-Wno-missing-field-initializers', language: 'c')
if get_option('fuzzers')
  # Clang alone objects to NULL + 0, which is where an empty list ends.
  add_project_arguments('-fsanitize=fuzzer-no-link', '-fno-sanitize=pointer-overflow',
    language: 'c')
endif
root_include = include_directories('.')

# One library per layer, each with only the layers below it.
subdir('base')
subdir('proto')
subdir('store')
subdir('gpu')
subdir('daemon')
subdir('client')

shardplan = executable('shardplan', 'client/cli/main.c', dependencies: cli_dep, install: true)
shardpland = executable('shardpland', 'daemon/server/main.c', dependencies: server_dep,
  install: true)
worker = executable('shardplan-worker', 'gpu/worker/main.c', dependencies: worker_dep,
  install: true)
# The wheel carries this test, for `python -m shardplan.gpu_check`.
if nvcc.found()
  cuda_test = custom_target('cuda_test', output: 'shardplan-cuda-test', build_by_default: true,
    input: ['tests/gpu/cuda_test.cu', cuda_kernels, 'base/error.c'],
    depend_files: 'tests/gpu/kernel_cases.h', command: [nvcc_command, '@INPUT@', '-o', '@OUTPUT@'])
endif
alias_target('programs', shardplan, shardpland, worker, engine_lib, checkpoint_lib, libshardplan)
# What an analyser needs before anything is compiled.
alias_target('generated', messages, standard_messages)
subdir('daemon/packaging')

if get_option('tests')
  subdir('tests')
endif
