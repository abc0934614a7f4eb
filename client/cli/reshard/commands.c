/* shardplan reshard */
#include "base/checked.h"
#include "base/stop.h"
#include "base/text.h"
#include "client/cli/reshard/layouts.h"
#include "client/lib/checkpoint/job.h"
#include "client/lib/checkpoint/paths.h"
#include "client/lib/checkpoint/staging.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct reshard {
    sp_cli *cli;
    sp_arena *arena;
    sp_checkpoint checkpoint;
    Shardplan__V1__ReshardRequest request;
    Shardplan__V1__Job job;
    Shardplan__V1__JobFile **outputs; /* the job's last `ranks` files */
    int ranks;
    int64_t output_bytes;
    sp_staging staging;
    Shardplan__V1__JobStatus status; /* the latest */
    int shown_percent;               /* -1 before any progress is shown */
} reshard;

static bool read_options(reshard *self, sp_error *error)
{
    sp_cli *cli = self->cli;
    const bool plan = sp_cli_has(cli, "plan"), globs = sp_cli_has(cli, "layout");
    int64_t workers = 0;
    if (plan && globs)
        return sp_cli_misused(cli, error, "give --plan or --layout, not both");
    if (!plan && !sp_cli_has(cli, "mesh"))
        return sp_cli_misused(cli, error, "--mesh is required; --mesh 1 makes one whole file");
    if (!sp_cli_mesh(cli, "mesh", &self->request.mesh, &self->request.n_mesh, error) ||
        !sp_cli_int(cli, "workers", 1, INT32_MAX, &workers, error) ||
        !sp_cli_seconds(cli, "time-limit", &self->job.deadline_seconds, error))
        return false;
    if (!plan && !globs && sp_reshard_ranks(&self->request) > 1)
        return sp_cli_misused(cli, error, "say how to split the tensors, with --plan or --layout");
    self->request.dedup = sp_cli_has(cli, "dedup");
    self->job.workers = (uint32_t)workers;
    if (sp_cli_has(cli, "group"))
        self->job.group = (char *)sp_printable(self->arena, sp_cli_value(cli, "group"));
    return true;
}

static bool read_input(reshard *self, sp_error *error)
{
    if (!sp_checkpoint_read(self->arena, sp_cli_argument(self->cli, 0), &self->checkpoint, error))
        return false;
    self->request.tensors = self->checkpoint.tensors.items;
    self->request.n_tensors = (size_t)self->checkpoint.tensors.count;
    if (!sp_choose_layouts(self->cli, &self->request, error))
        return false;
    self->ranks = sp_reshard_ranks(&self->request);
    return true;
}

static bool make_job(reshard *self, sp_error *error)
{
    const Shardplan__V1__ReshardResponse *moves =
        sp_cli_call(self->cli, "/shardplan.v1.Router/PlanReshard", &self->request,
                    &shardplan__v1__reshard_response__descriptor, error);
    if (!moves ||
        !sp_reshard_job(self->arena, &self->checkpoint, moves, self->ranks, &self->job, error))
        return false;
    self->job.description = sp_format(self->arena, "reshard %s",
                                      sp_printable(self->arena, sp_cli_argument(self->cli, 0)));
    self->outputs = self->job.files + self->checkpoint.files.count;
    for (int rank = 0; rank < self->ranks; rank++)
        self->output_bytes = sp_saturating_add(self->output_bytes, self->outputs[rank]->size);
    if (self->output_bytes / 2 > sp_max(self->checkpoint.bytes, 1 << 20) && !self->request.dedup)
        sp_cli_warn(self->cli, "replicas make the output %s; --dedup stores each once, in %s",
                    sp_bytes_text(self->arena, self->output_bytes),
                    sp_bytes_text(self->arena, self->checkpoint.bytes));
    return true;
}

/* A terminal gets one line that is redrawn, and a log a line for each tenth. */
static bool show_progress(void *context, void *message, sp_error *error)
{
    (void)error;
    reshard *self = context;
    const Shardplan__V1__JobStatus *status = message;
    self->status = *status;
    if (status->total_bytes <= 0 || status->state > SHARDPLAN__V1__JOB_STATUS__STATE__DONE)
        return true;
    const bool terminal = isatty(STDERR_FILENO);
    const int percent = (int)(100.0 * (double)status->done_bytes / (double)status->total_bytes);
    if (!terminal && self->shown_percent >= 0 && percent / 10 == self->shown_percent / 10)
        return true;
    self->shown_percent = percent;
    fprintf(stderr, "%sjob %" PRIu64 ": %3d%%, %s of %s%s", terminal ? "\r" : "", status->id,
            percent, sp_bytes_text(self->arena, status->done_bytes),
            sp_bytes_text(self->arena, status->total_bytes), terminal ? "\033[K" : "\n");
    return true;
}

/* Workers on other hosts may have written to a folder of the same name on another disk. */
static bool check_outputs(const reshard *self, sp_error *error)
{
    if (self->status.state != SHARDPLAN__V1__JOB_STATUS__STATE__DONE)
        return sp_fail(error, SP_ABORTED, "the job ended before it was done");
    for (int rank = 0; rank < self->ranks; rank++) {
        struct stat status;
        if (stat(self->outputs[rank]->path, &status) != 0 ||
            status.st_size != self->outputs[rank]->size)
            return sp_fail(error, SP_ABORTED,
                           "the job is done, but %s is not here; the workers and this command "
                           "must share a file system",
                           self->outputs[rank]->path);
    }
    return true;
}

static bool run_job(void *context, sp_error *error)
{
    reshard *self = context;
    for (int rank = 0; rank < self->ranks; rank++)
        self->outputs[rank]->path =
            sp_path_join(self->arena, self->staging.folder, self->outputs[rank]->path);
    const bool done =
        sp_cli_stream(self->cli, "/shardplan.v1.Transfers/RunJob", &self->job,
                      &shardplan__v1__job_status__descriptor, show_progress, self, error);
    if (self->shown_percent >= 0 && isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
    return done && check_outputs(self, error) &&
           sp_staging_commit(&self->staging, self->outputs[0]->path, error);
}

static bool write_output(reshard *self, sp_error *error)
{
    if (!sp_staging_begin(self->arena, &self->staging, self->output_bytes, error))
        return false;
    sp_staging_watch_signals(&self->staging);
    const bool done = sp_guard(run_job, self, error);
    sp_staging_end(&self->staging);
    return done;
}

static void write_summary(const reshard *self, sp_json *json, double seconds)
{
    sp_json_begin_object(json, NULL);
    sp_json_begin_array(json, "files");
    for (int rank = 0; rank < self->ranks; rank++)
        sp_json_string(json, NULL,
                       self->staging.one_file
                           ? self->staging.shown
                           : sp_path_join(self->arena, self->staging.shown,
                                          sp_path_name(self->outputs[rank]->path)));
    sp_json_end_array(json);
    sp_json_begin_object(json, "layouts");
    for (size_t index = 0; index < self->request.n_tensors; index++)
        sp_json_string(json, self->request.tensors[index]->name,
                       self->request.tensors[index]->layout);
    sp_json_end_object(json);
    sp_json_int(json, "bytes", self->output_bytes);
    sp_json_double(json, "seconds", seconds);
    sp_json_end_object(json);
}

static void print_summary(const reshard *self, double seconds)
{
    const size_t tensors = self->request.n_tensors;
    size_t split = 0;
    for (size_t index = 0; index < tensors && self->ranks > 1; index++)
        split += strchr(self->request.tensors[index]->layout, 'S') != NULL;
    sp_cli_print(self->cli, "Wrote %s: %zu tensor%s (%zu split) in %d file%s, %s, in %s\n",
                 self->staging.shown, tensors, tensors == 1 ? "" : "s", split, self->ranks,
                 self->ranks == 1 ? "" : "s", sp_bytes_text(self->arena, self->output_bytes),
                 sp_seconds_text(self->arena, seconds));
}

static bool run_reshard(sp_cli *cli, sp_error *error)
{
    const double start = sp_now();
    reshard self = {cli, sp_cli_arena(cli), .request = SHARDPLAN__V1__RESHARD_REQUEST__INIT,
                    .job = SHARDPLAN__V1__JOB__INIT, .shown_percent = -1};
    const char *output = sp_cli_argument(cli, 1);
    if (!read_options(&self, error) || !read_input(&self, error))
        return false;
    const bool one_file = self.ranks == 1 && sp_has_suffix(output, ".safetensors");
    if (!sp_staging_prepare(self.arena, output, one_file, &self.staging, error) ||
        !make_job(&self, error) || !write_output(&self, error))
        return false;
    if (sp_cli_json(cli))
        write_summary(&self, sp_cli_json(cli), sp_now() - start);
    else
        print_summary(&self, sp_now() - start);
    return true;
}

static const sp_option reshard_options[] = {
    {"mesh", "MESH", "the ranks to write a file for, as in 2x4; 1 makes one whole file"},
    {"plan", "FILE", "take the layouts and the mesh from a plan"},
    {"layout", "GLOB=LAYOUT",
     "the layout of matching tensors with as many dimensions; the last wins", .repeated = true},
    {"dedup", NULL, "store a shard that several ranks hold in only one of their files"},
    {"group", "NAME", "run on this group of registered workers"},
    {"workers", "N", "use at most this many workers"},
    {"time-limit", "SECONDS", "give up after this long"},
    {0},
};

const sp_command sp_reshard_commands[] = {
    {"reshard", "IN OUT", "Move a safetensors checkpoint to another mesh and other layouts",
     run_reshard, reshard_options},
    {0},
};
