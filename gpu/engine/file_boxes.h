/* Boxes in files, read and written without mapping them: a file that shrinks or a disk that fills
 * is then an error and no signal, and the file's pages never count as the process's memory. */
#pragma once

#include "gpu/engine/moves.h"
#include "gpu/kernels/device.h"

enum { SP_FILE_WINDOW_BYTES = 256 << 10 };

/* The box's source is at `offset` in the file. `window` is scratch memory. */
bool sp_file_read_box(const sp_file *file, int64_t offset, const sp_box_copy *box, char *window,
                      sp_error *error);
/* The box's target is. Nobody else may be writing between its rows. */
bool sp_file_write_box(const sp_file *file, int64_t offset, const sp_box_copy *box, char *window,
                       sp_error *error);
bool sp_file_write_at(const sp_file *file, int64_t offset, const void *bytes, int64_t length,
                      sp_error *error);
