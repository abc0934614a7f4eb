#include "client/lib/graph/archive.h"

#include "base/checked.h"
#include "base/text.h"
#include "client/lib/graph/export.h"

#include <fnmatch.h>
#include <string.h>
#include <zip.h>

enum { PIECE_BYTES = 64 << 10, MAX_MEMBER_BYTES = 1 << 30 };

typedef struct archive {
    sp_arena *arena, *scratch;
    zip_t *zip;
    zip_file_t *member; /* open while it is parsed, which may unwind */
    const char *folder; /* "" or "gpt2/" */
    const char *model;  /* "model" */
    Shardplan__V1__Graph *graph;
} archive;

static bool parse_open_member(archive *in, const sp_tree **tree, sp_error *error)
{
    sp_tree_parser *parser = sp_tree_parser_create(in->scratch, in->arena);
    char *piece = sp_alloc(in->scratch, PIECE_BYTES, 1);
    for (zip_int64_t total = 0, got; (got = zip_fread(in->member, piece, PIECE_BYTES));) {
        if (got < 0)
            return sp_fail(error, SP_INVALID, "it is damaged (%s); copy or save the archive again",
                           zip_file_strerror(in->member));
        if ((total += got) > MAX_MEMBER_BYTES)
            return sp_fail(error, SP_TOO_LARGE, "it is larger than the limit of %s",
                           sp_bytes_text(in->scratch, MAX_MEMBER_BYTES));
        if (!sp_tree_parser_feed(parser, (sp_bytes){piece, (size_t)got}, error))
            return false;
    }
    return (*tree = sp_tree_parser_finish(parser, error));
}

static bool parse_member(archive *in, const char *name, const sp_tree **tree, sp_error *error)
{
    if (!(in->member = zip_fopen(in->zip, name, 0)))
        return sp_fail(error, SP_INVALID, "%s: %s", name, zip_strerror(in->zip));
    const bool parsed = parse_open_member(in, tree, error);
    zip_fclose(in->member);
    in->member = NULL;
    return parsed || sp_fail_in(error, "%s", name);
}

/* Other archives that PyTorch writes, by a member that gives each away. */
static bool fail_without_program(const archive *in, sp_error *error)
{
    static const struct {
        const char *member, *kind;
    } others[] = {
        {"*data/aotinductor/*", "an AOTInductor package, which holds compiled code and no graph"},
        {"*serialized_exported_program.json", "an export of PyTorch 2.7 or earlier"},
        {"*constants.pkl", "a TorchScript module, from torch.jit.save"},
        {"*data.pkl", "a pickle, from torch.save"},
    };
    const char *kind = NULL;
    const zip_int64_t count = zip_get_num_entries(in->zip, 0);
    for (int other = 0; other < SP_COUNT_OF(others) && !kind; other++)
        for (zip_int64_t i = 0; i < count && !kind; i++) {
            const char *name = zip_get_name(in->zip, (zip_uint64_t)i, 0);
            if (name && fnmatch(others[other].member, name, 0) == 0)
                kind = others[other].kind;
        }
    return sp_fail(error, SP_INVALID,
                   "it holds no models/model.json%s%s; write the program with torch.export.save "
                   "of PyTorch 2.8 or later",
                   kind ? ": it is " : "", kind ? kind : "");
}

/* models/model.json, or else the only program there is. */
static bool find_program(archive *in, const char **program, sp_error *error)
{
    int found = 0;
    for (zip_int64_t i = 0, count = zip_get_num_entries(in->zip, 0); i < count; i++) {
        const char *name = zip_get_name(in->zip, (zip_uint64_t)i, 0);
        const char *file = name && strrchr(name, '/') ? strrchr(name, '/') + 1 : name;
        if (!name || *file == '.' ||
            (fnmatch("*/models/*.json", name, 0) && fnmatch("models/*.json", name, 0)) ||
            file - name < (long)strlen("models/"))
            continue;
        *program = name;
        in->folder = sp_strndup(in->scratch, name, (size_t)(file - name) - strlen("models/"));
        in->model = sp_strndup(in->scratch, file, strlen(file) - strlen(".json"));
        if (strcmp(in->model, "model") == 0)
            return true;
        found++;
    }
    if (found > 1)
        return sp_fail(error, SP_UNSUPPORTED,
                       "it holds %d programs; save the one to plan with torch.export.save", found);
    return found || fail_without_program(in, error);
}

static void append_numbers(sp_text *key, const sp_tree *tree)
{
    if (tree && tree->kind == SP_TREE_INT)
        sp_text_append(key, &tree->integer, sizeof tree->integer);
    SP_TREE_EACH (child, tree)
        append_numbers(key, child);
}

/* What is equal for two names of one tensor. Empty if the archive holds no data for it: tensors
 * without data share one empty file, tied or not. */
static sp_text identity_of(archive *in, const char *folder, const sp_tree *entry)
{
    sp_text key = {in->scratch};
    const char *file = sp_tree_text(entry, "path_name");
    const sp_tree *meta = sp_tree_get(entry, "tensor_meta");
    const char *path = sp_format(in->scratch, "%sdata/%s/%s", in->folder, folder, file ? file : "");
    zip_stat_t status;
    if (zip_stat(in->zip, path, 0, &status) == 0 && status.size) {
        sp_text_append(&key, path, strlen(path) + 1);
        append_numbers(&key, meta);
    }
    return key;
}

/* Gives each target in the folder's table of contents its identity, if it has one. */
static bool read_identities(archive *in, const char *folder, sp_intern_table *by_target,
                            sp_error *error)
{
    const char *name = sp_format(in->scratch, "%sdata/%s/%s_%s_config.json", in->folder, folder,
                                 in->model, folder);
    const sp_tree *contents = NULL;
    if (zip_name_locate(in->zip, name, 0) >= 0 && !parse_member(in, name, &contents, error))
        return false;
    SP_TREE_EACH (entry, sp_tree_get(contents, "config")) {
        const sp_text key = identity_of(in, folder, entry);
        if (key.length)
            *sp_intern_value(by_target, entry->key, strlen(entry->key)) =
                sp_copy(in->scratch, &key, 1, sizeof key);
    }
    return true;
}

static bool find_ties(archive *in, sp_error *error)
{
    sp_intern_table by_target = {in->scratch}, first_names = {in->scratch};
    if (!read_identities(in, "weights", &by_target, error) ||
        !read_identities(in, "constants", &by_target, error))
        return false;
    const Shardplan__V1__Body *body = in->graph->bodies[0];
    in->graph->ties_known = true;
    for (size_t i = 0; i < body->n_inputs; i++) {
        Shardplan__V1__Input *input = body->inputs[i];
        const sp_text *key = *sp_intern_value(&by_target, input->target, strlen(input->target));
        if (!key) {
            in->graph->ties_known &= input->kind != SHARDPLAN__V1__INPUT__KIND__PARAMETER;
            continue;
        }
        void **first = sp_intern_value(&first_names, key->bytes, key->length);
        if (*first)
            input->tied_to = *first;
        else
            *first = input->name;
    }
    return true;
}

static bool read_archive(void *context, sp_error *error)
{
    archive *in = context;
    const char *name = NULL;
    const sp_tree *program = NULL;
    return find_program(in, &name, error) && parse_member(in, name, &program, error) &&
           (in->graph = sp_export_read(in->arena, in->scratch, program, error)) &&
           find_ties(in, error);
}

static zip_t *open_archive(const char *path, sp_bytes contents, sp_error *error)
{
    zip_error_t problem;
    zip_error_init(&problem);
    zip_source_t *source =
        contents.data ? zip_source_buffer_create(contents.data, contents.length, 0, &problem)
                      : zip_source_file_create(path, 0, -1, &problem);
    zip_t *zip = source ? zip_open_from_source(source, ZIP_RDONLY, &problem) : NULL;
    if (!zip) {
        sp_error_set(error, SP_INVALID,
                     "the archive is cut off or damaged (%s); copy or save it again",
                     zip_error_strerror(&problem));
        zip_source_free(source);
    }
    zip_error_fini(&problem);
    return zip;
}

Shardplan__V1__Graph *sp_archive_read(sp_arena *arena, const char *path, sp_bytes contents,
                                      sp_error *error)
{
    archive in = {arena, sp_arena_child(arena)};
    in.zip = open_archive(path, contents, error);
    const bool done = in.zip && sp_guard(read_archive, &in, error);
    if (in.member)
        zip_fclose(in.member);
    if (in.zip)
        zip_discard(in.zip);
    sp_arena_destroy(in.scratch);
    return done ? in.graph : NULL;
}
