#include "gpu/engine/file_boxes.h"

#include "base/checked.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* Rows that are this close together are cheaper to take with their gaps than one by one. */
enum { CLOSE_STRIDE = 4096 };

typedef struct file_walk {
    const sp_file *file;
    const sp_box_copy *box;
    const int64_t *file_stride, *memory_stride;
    bool writes;
    char *window;
    sp_error *error;
} file_walk;

static bool read_at(const sp_file *file, int64_t offset, char *bytes, int64_t length,
                    sp_error *error)
{
    for (int64_t done = 0; done < length;) {
        const ssize_t got =
            pread(file->descriptor, bytes + done, (size_t)(length - done), offset + done);
        if (got == 0)
            return sp_fail(error, SP_DAMAGED, "%s is cut off: it ends before byte %" PRId64,
                           file->path, offset + length);
        if (got < 0 && errno != EINTR)
            return sp_fail(error, SP_DAMAGED, "cannot read %s: %s", file->path, strerror(errno));
        done += sp_max(got, 0);
    }
    return true;
}

bool sp_file_write_at(const sp_file *file, int64_t offset, const void *bytes, int64_t length,
                      sp_error *error)
{
    for (int64_t done = 0; done < length;) {
        const ssize_t put = pwrite(file->descriptor, (const char *)bytes + done,
                                   (size_t)(length - done), offset + done);
        if (put < 0 && errno != EINTR)
            return sp_fail(error, SP_INFEASIBLE, "cannot write %s: %s", file->path,
                           strerror(errno));
        done += sp_max(put, 0);
    }
    return true;
}

static bool move_run(const file_walk *walk, int64_t offset, char *memory)
{
    return walk->writes ? sp_file_write_at(walk->file, offset, memory, walk->box->run, walk->error)
                        : read_at(walk->file, offset, memory, walk->box->run, walk->error);
}

/* Moves the runs of the innermost dimension through the window, many at a time. */
static bool move_close_runs(const file_walk *walk, int64_t offset, char *memory)
{
    const sp_box_copy *box = walk->box;
    const int64_t stride = walk->file_stride[0], per_window = SP_FILE_WINDOW_BYTES / stride;
    sp_box_copy part = *box;
    part.dims = 1;
    for (int64_t row = 0; row < box->size[0]; row += per_window) {
        part.size[0] = sp_min(per_window, box->size[0] - row);
        char *rows = memory + row * walk->memory_stride[0];
        part.source = walk->writes ? rows : walk->window;
        part.target = walk->writes ? walk->window : rows;
        const int64_t start = offset + row * stride, span = (part.size[0] - 1) * stride + box->run;
        if (!read_at(walk->file, start, walk->window, span, walk->error))
            return false;
        sp_cpu_copy(&part);
        if (walk->writes && !sp_file_write_at(walk->file, start, walk->window, span, walk->error))
            return false;
    }
    return true;
}

static bool move_dimension(const file_walk *walk, int dim, int64_t offset, char *memory)
{
    if (dim < 0)
        return move_run(walk, offset, memory);
    if (dim == 0 && walk->file_stride[0] <= CLOSE_STRIDE)
        return move_close_runs(walk, offset, memory);
    for (int64_t i = 0; i < walk->box->size[dim]; i++)
        if (!move_dimension(walk, dim - 1, offset + i * walk->file_stride[dim],
                            memory + i * walk->memory_stride[dim]))
            return false;
    return true;
}

bool sp_file_read_box(const sp_file *file, int64_t offset, const sp_box_copy *box, char *window,
                      sp_error *error)
{
    const file_walk walk = {file,   box,  box->source_stride, box->target_stride, false,
                            window, error};
    return move_dimension(&walk, box->dims - 1, offset, box->target);
}

bool sp_file_write_box(const sp_file *file, int64_t offset, const sp_box_copy *box, char *window,
                       sp_error *error)
{
    const file_walk walk = {file, box, box->target_stride, box->source_stride, true, window, error};
    return move_dimension(&walk, box->dims - 1, offset, (char *)box->source);
}
