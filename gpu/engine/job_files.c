#include "gpu/engine/job_files.h"

#include "gpu/engine/file_boxes.h"

#include <unistd.h>

sp_job_files sp_job_files_of(sp_arena *arena, const Shardplan__V1__Assignment *assignment)
{
    const sp_job_files job = {assignment, SP_NEW(arena, sp_file, assignment->n_files),
                              SP_NEW(arena, sp_output, assignment->n_files)};
    for (size_t i = 0; i < assignment->n_files; i++)
        job.files[i] = (sp_file){assignment->files[i]->path, -1, assignment->files[i]->size};
    return job;
}

static bool open_output(sp_job_files *job, const sp_folders *folders, size_t index, sp_error *error)
{
    const Shardplan__V1__JobFile *wanted = job->assignment->files[index];
    if (!sp_output_create(folders, wanted->path, wanted->size, &job->outputs[index], error))
        return false;
    job->files[index].descriptor = job->outputs[index].descriptor;
    return sp_file_write_at(&job->files[index], 0, wanted->header.data, (int64_t)wanted->header.len,
                            error);
}

static bool open_input(const sp_folders *folders, sp_file *file, sp_error *error)
{
    file->descriptor = sp_input_open(folders, file->path, file->size, error);
    return file->descriptor >= 0;
}

bool sp_job_files_open(sp_job_files *job, const sp_folders *folders, sp_error *error)
{
    for (size_t i = 0; i < job->assignment->n_files; i++)
        if (!(job->assignment->files[i]->output ? open_output(job, folders, i, error)
                                                : open_input(folders, &job->files[i], error)))
            return false;
    return true;
}

static bool is_open_output(const sp_job_files *job, size_t index)
{
    return job->assignment->files[index]->output && job->files[index].descriptor >= 0;
}

bool sp_job_files_publish(sp_job_files *job, sp_error *error)
{
    for (size_t i = 0; job->assignment && i < job->assignment->n_files; i++)
        if (is_open_output(job, i) && !sp_output_publish(&job->outputs[i], error))
            return false;
    return true;
}

void sp_job_files_close(sp_job_files *job, bool keep_outputs)
{
    for (size_t i = 0; job->assignment && i < job->assignment->n_files; i++)
        if (is_open_output(job, i))
            sp_output_close(&job->outputs[i], keep_outputs);
        else if (job->files[i].descriptor >= 0)
            close(job->files[i].descriptor);
}
