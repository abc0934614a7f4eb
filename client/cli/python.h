/* What only PyTorch can do is handed to the Python package: $SHARDPLAN_PYTHON's, or python3's. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

/* A call of `main(arguments)` in one of the package's modules. */
typedef struct sp_python_call {
    const char *module;  /* "calibrate" */
    const char *purpose; /* what errors call it */
    SP_LIST(char *) arguments;
} sp_python_call;

/* Replaces this process. It returns only on failure. */
bool sp_python_exec(sp_arena *arena, const sp_python_call *call, sp_error *error);
/* Reads all that it writes to stdout. With exit status 2, that is the error's message. */
bool sp_python_read(sp_arena *arena, const sp_python_call *call, sp_bytes *output, sp_error *error);
