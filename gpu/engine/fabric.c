#include "gpu/engine/fabric.h"

#include "base/stop.h"
#include "gpu/engine/ucx.h"

#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* A tag is the sender's rank and the message's number, or ABORT_TAG. */
enum { NUMBER_BITS = 43 };
static const ucp_tag_t ABORT_TAG = (ucp_tag_t)1 << 63;

/* An address is the kernel's boot id, which tells hosts apart, and then UCX's own. */
enum { HOST_ID_BYTES = 36 };

enum { SLEEP_MILLISECONDS = 50 };
/* A peer may leave while its last bytes, or its reason for giving up, are still on their way. */
static const double LAST_WORDS_SECONDS = 0.1;
static const double CLOSE_SECONDS = 0.25;

typedef struct peer {
    void *address; /* UCX's */
    ucp_ep_h endpoint;
    void *closing; /* a request that says goodbye or closes the endpoint */
    uint64_t sends, receives;
    double lost_at; /* 0 while it lives */
    ucs_status_t loss;
} peer;

/* A message that UCX has not finished with. */
typedef struct posting {
    LIST_ENTRY(posting) link;
    sp_fabric *fabric;
    sp_parcel parcel;
    void *request; /* of a receive that can be cancelled */
} posting;

struct sp_fabric {
    ucp_context_h context;
    ucp_worker_h worker;
    int events; /* readable when the armed worker has work */
    bool takes_cuda, connected, any_lost;
    void *address;
    size_t address_length;
    ucp_mem_h registered;
    uintptr_t registered_start, registered_bytes;
    int rank, size;
    peer *peers;
    LIST_HEAD(, posting) posted, spare;
    sp_error failure;
    /* Why a peer gave up, and why this rank did. */
    char heard[sizeof(((sp_error *)0)->message)], said[sizeof(((sp_error *)0)->message)];
    void *listening;
    bool heard_abort;
};

static bool check(ucs_status_t status, const char *doing, sp_error *error)
{
    return status == UCS_OK ||
           sp_fail(error, SP_INTERNAL, "UCX cannot %s: %s; check UCX_TLS and UCX_NET_DEVICES",
                   doing, sp_ucx.ucs_status_string(status));
}

static bool out_of_memory(sp_error *error)
{
    return sp_fail(error, SP_EXHAUSTED, "out of memory");
}

static void *duplicate(const void *bytes, size_t length)
{
    void *copy = malloc(length);
    return copy ? memcpy(copy, bytes, length) : NULL;
}

/* ---- Failures ---- */

static void lose(sp_fabric *fabric, peer *other, ucs_status_t status)
{
    if (other->lost_at > 0)
        return;
    other->lost_at = sp_now();
    other->loss = status;
    fabric->any_lost = true;
}

static void word_loss(const sp_fabric *fabric, int rank, sp_error *error)
{
    sp_error_set(error, SP_ABORTED, "rank %d died, left or cannot be reached from rank %d (%s)",
                 rank, fabric->rank, sp_ucx.ucs_status_string(fabric->peers[rank].loss));
}

static void on_peer_lost(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    sp_fabric *fabric = context;
    for (peer *each = fabric->peers; each < fabric->peers + fabric->size; each++)
        if (each->endpoint == endpoint)
            lose(fabric, each, status);
}

static void on_abort_heard(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                           void *context)
{
    (void)info;
    sp_fabric *fabric = context;
    fabric->listening = NULL;
    sp_ucx.ucp_request_free(request);
    if (status != UCS_OK)
        return;
    /* What a peer says is closer to the cause than the broken connection that follows. */
    fabric->heard_abort = true;
    sp_error_set(&fabric->failure, SP_ABORTED, "%s", fabric->heard);
}

static void listen_for_abort(sp_fabric *fabric)
{
    const ucp_request_param_t options = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                         UCP_OP_ATTR_FIELD_USER_DATA |
                                                         UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                         .cb.recv = on_abort_heard,
                                         .user_data = fabric};
    void *request = sp_ucx.ucp_tag_recv_nbx(fabric->worker, fabric->heard, sizeof fabric->heard - 1,
                                            ABORT_TAG, ~(ucp_tag_t)0, &options);
    fabric->listening = UCS_PTR_IS_PTR(request) ? request : NULL;
}

/* Fails the messages of lost peers. UCX itself never fails a receive whose sender has died. */
bool sp_fabric_healthy(sp_fabric *fabric, sp_error *error)
{
    if (fabric->any_lost) {
        const double cutoff = sp_now() - LAST_WORDS_SECONDS;
        for (posting *each = LIST_FIRST(&fabric->posted); each; each = LIST_NEXT(each, link)) {
            const peer *other = &fabric->peers[each->parcel.peer];
            if (other->lost_at > 0 && other->lost_at < cutoff && !fabric->failure.code)
                word_loss(fabric, each->parcel.peer, &fabric->failure);
        }
    }
    if (fabric->failure.code)
        *error = fabric->failure;
    return !fabric->failure.code;
}

int sp_fabric_awaited_peer(const sp_fabric *fabric)
{
    int oldest = -1;
    for (posting *each = LIST_FIRST(&fabric->posted); each; each = LIST_NEXT(each, link))
        oldest = each->parcel.peer;
    return oldest;
}

/* ---- Messages ---- */

/* Receivers have an endpoint too: its keepalive is what notices a dead sender. */
static ucs_status_t reach(sp_fabric *fabric, peer *other)
{
    if (other->endpoint || other->lost_at > 0)
        return other->loss;
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = other->address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_peer_lost, fabric}};
    const ucs_status_t status = sp_ucx.ucp_ep_create(fabric->worker, &params, &other->endpoint);
    if (status != UCS_OK) {
        other->endpoint = NULL;
        lose(fabric, other, status);
    }
    return status;
}

static posting *post(sp_fabric *fabric, const sp_parcel *parcel)
{
    (*parcel->pending)++;
    posting *entry = LIST_FIRST(&fabric->spare);
    if (entry)
        LIST_REMOVE(entry, link);
    else if (!(entry = malloc(sizeof *entry))) {
        out_of_memory(&fabric->failure);
        return NULL;
    }
    *entry = (posting){.fabric = fabric, .parcel = *parcel};
    LIST_INSERT_HEAD(&fabric->posted, entry, link);
    return entry;
}

static void settle(posting *entry, ucs_status_t status)
{
    sp_fabric *fabric = entry->fabric;
    if (status != UCS_OK && status != UCS_ERR_MESSAGE_TRUNCATED) {
        entry->request = NULL; /* it stays posted, for sp_fabric_healthy to fail */
        lose(fabric, &fabric->peers[entry->parcel.peer], status);
        return;
    }
    if (status == UCS_OK)
        (*entry->parcel.pending)--;
    else if (!fabric->failure.code)
        sp_error_set(&fabric->failure, SP_INVALID,
                     "rank %d sent another amount than the %zu bytes that rank %d expected; both "
                     "must run the same transfers in the same order",
                     entry->parcel.peer, entry->parcel.bytes, fabric->rank);
    LIST_REMOVE(entry, link);
    LIST_INSERT_HEAD(&fabric->spare, entry, link);
}

static void on_sent(void *request, ucs_status_t status, void *entry)
{
    settle(entry, status);
    sp_ucx.ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *context)
{
    posting *entry = context;
    const bool short_message = status == UCS_OK && info->length != entry->parcel.bytes;
    settle(entry, short_message ? UCS_ERR_MESSAGE_TRUNCATED : status);
    sp_ucx.ucp_request_free(request);
}

/* It is stated because UCX's own detection relies on the hooks that are off. */
static ucs_memory_type_t memory_type(bool on_device)
{
    return on_device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

static ucp_request_param_t options_for(posting *entry)
{
    const sp_fabric *fabric = entry->fabric;
    const bool is_registered =
        (uintptr_t)entry->parcel.data - fabric->registered_start < fabric->registered_bytes;
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                                 (is_registered ? UCP_OP_ATTR_FIELD_MEMH : 0),
                                 .user_data = entry,
                                 .memh = fabric->registered,
                                 .memory_type = memory_type(entry->parcel.on_device)};
}

void sp_fabric_register(sp_fabric *fabric, void *start, size_t bytes, bool on_device)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                       UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                         .address = start,
                                         .length = bytes,
                                         .memory_type = memory_type(on_device)};
    if (sp_ucx.ucp_mem_map(fabric->context, &params, &fabric->registered) != UCS_OK)
        return;
    fabric->registered_start = (uintptr_t)start;
    fabric->registered_bytes = bytes;
}

static ucp_tag_t tag_of(int sender, uint64_t number)
{
    return (ucp_tag_t)sender << NUMBER_BITS | (number & (((ucp_tag_t)1 << NUMBER_BITS) - 1));
}

uint64_t sp_fabric_next_send(sp_fabric *fabric, int rank)
{
    return fabric->peers[rank].sends++;
}

uint64_t sp_fabric_next_receive(sp_fabric *fabric, int rank)
{
    return fabric->peers[rank].receives++;
}

void sp_fabric_send(sp_fabric *fabric, const sp_parcel *parcel)
{
    posting *entry = post(fabric, parcel);
    if (!entry)
        return;
    peer *other = &fabric->peers[parcel->peer];
    const ucs_status_t status = reach(fabric, other);
    if (status != UCS_OK) {
        settle(entry, status);
        return;
    }
    ucp_request_param_t options = options_for(entry);
    options.cb.send = on_sent;
    void *request = sp_ucx.ucp_tag_send_nbx(other->endpoint, parcel->data, parcel->bytes,
                                            tag_of(fabric->rank, parcel->number), &options);
    if (!UCS_PTR_IS_PTR(request))
        settle(entry, UCS_PTR_STATUS(request));
}

void sp_fabric_receive(sp_fabric *fabric, const sp_parcel *parcel)
{
    posting *entry = post(fabric, parcel);
    if (!entry)
        return;
    reach(fabric, &fabric->peers[parcel->peer]); /* what a lost peer sent may be here already */
    ucp_request_param_t options = options_for(entry);
    options.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL; /* only the callback has the length */
    options.cb.recv = on_received;
    entry->request =
        sp_ucx.ucp_tag_recv_nbx(fabric->worker, parcel->data, parcel->bytes,
                                tag_of(parcel->peer, parcel->number), ~(ucp_tag_t)0, &options);
    if (UCS_PTR_IS_ERR(entry->request))
        settle(entry, UCS_PTR_STATUS(entry->request));
}

bool sp_fabric_progress(sp_fabric *fabric)
{
    bool worked = false;
    while (sp_ucx.ucp_worker_progress(fabric->worker))
        worked = true;
    return worked;
}

static void sleep_at_most(sp_fabric *fabric, int wake, int milliseconds)
{
    if (sp_ucx.ucp_worker_arm(fabric->worker) != UCS_OK) {
        sched_yield(); /* busy: often a peer has to run first, on this very core */
        return;
    }
    struct pollfd watched[] = {{fabric->events, POLLIN, 0}, {wake, POLLIN, 0}};
    poll(watched, 2, milliseconds);
}

void sp_fabric_sleep(sp_fabric *fabric, int wake)
{
    sleep_at_most(fabric, wake, SLEEP_MILLISECONDS);
}

/* ---- Opening and closing ---- */

static bool open_context(sp_fabric *fabric, sp_error *error)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucp_context_attr_t traits = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (!check(
            sp_ucx.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &fabric->context),
            "start", error) ||
        !check(sp_ucx.ucp_context_query(fabric->context, &traits), "describe itself", error))
        return false;
    fabric->takes_cuda = traits.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA);
    return true;
}

/* Without one, all hosts are taken for the same, which only connects them sooner. */
static void read_host_id(void *id)
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file)
        return;
    if (fread(id, HOST_ID_BYTES, 1, file) != 1)
        memset(id, 0, HOST_ID_BYTES);
    fclose(file);
}

static bool open_worker(sp_fabric *fabric, sp_error *error)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_address_t *address;
    if (!check(sp_ucx.ucp_worker_create(fabric->context, &params, &fabric->worker),
               "create a worker", error) ||
        !check(sp_ucx.ucp_worker_get_efd(fabric->worker, &fabric->events), "wait for events",
               error) ||
        !check(sp_ucx.ucp_worker_get_address(fabric->worker, &address, &fabric->address_length),
               "give an address", error))
        return false;
    if ((fabric->address = calloc(1, HOST_ID_BYTES + fabric->address_length))) {
        read_host_id(fabric->address);
        memcpy((char *)fabric->address + HOST_ID_BYTES, address, fabric->address_length);
        fabric->address_length += HOST_ID_BYTES;
    }
    sp_ucx.ucp_worker_release_address(fabric->worker, address);
    listen_for_abort(fabric);
    return fabric->address || out_of_memory(error);
}

sp_fabric *sp_fabric_open(sp_error *error)
{
    if (!sp_ucx_load(error))
        return NULL;
    sp_fabric *fabric = calloc(1, sizeof *fabric);
    if (!fabric) {
        out_of_memory(error);
        return NULL;
    }
    if (open_context(fabric, error) && open_worker(fabric, error))
        return fabric;
    sp_fabric_close(fabric);
    return NULL;
}

const void *sp_fabric_address(const sp_fabric *fabric, size_t *length)
{
    *length = fabric->address_length;
    return fabric->address;
}

bool sp_fabric_takes_cuda(const sp_fabric *fabric)
{
    return fabric->takes_cuda;
}

/* UCX 1.13 can crash on the first message of a peer whose shared memory is gone. So this attaches
 * to it before any message is looked at, and if that is too late, none ever is. */
static bool reach_neighbours(sp_fabric *fabric, const void *const *addresses, sp_error *error)
{
    for (int rank = 0; rank < fabric->size; rank++)
        if (rank != fabric->rank && memcmp(addresses[rank], fabric->address, HOST_ID_BYTES) == 0 &&
            reach(fabric, &fabric->peers[rank]) != UCS_OK) {
            word_loss(fabric, rank, error);
            return false;
        }
    fabric->connected = true;
    return true;
}

bool sp_fabric_connect(sp_fabric *fabric, int rank, int size, const void *const *addresses,
                       const size_t *lengths, sp_error *error)
{
    if (fabric->peers)
        return sp_fail(error, SP_INVALID, "the engine is connected already");
    if (size < 1 || size > SP_MAX_RANKS || rank < 0 || rank >= size)
        return sp_fail(error, SP_INVALID, "there is no rank %d of %d; at most %d are possible",
                       rank, size, SP_MAX_RANKS);
    for (int i = 0; i < size; i++)
        if (lengths[i] <= HOST_ID_BYTES)
            return sp_fail(error, SP_INVALID, "rank %d has no address", i);
    if (!(fabric->peers = calloc((size_t)size, sizeof *fabric->peers)))
        return out_of_memory(error);
    fabric->rank = rank;
    fabric->size = size;
    for (int i = 0; i < size; i++)
        if (!(fabric->peers[i].address = duplicate((const char *)addresses[i] + HOST_ID_BYTES,
                                                   lengths[i] - HOST_ID_BYTES)))
            return out_of_memory(error);
    return reach_neighbours(fabric, addresses, error);
}

static bool all_settled(const sp_fabric *fabric)
{
    for (const peer *each = fabric->peers; each < fabric->peers + fabric->size; each++)
        if (each->closing && sp_ucx.ucp_request_check_status(each->closing) == UCS_INPROGRESS)
            return false;
    return true;
}

/* Waits a short while for each peer's `closing` request: a stopped peer would never answer. */
static void finish_requests(sp_fabric *fabric)
{
    const double deadline = sp_now() + CLOSE_SECONDS;
    for (sp_fabric_progress(fabric); !all_settled(fabric) && sp_now() < deadline;)
        if (!sp_fabric_progress(fabric))
            sleep_at_most(fabric, -1, 5);
    for (peer *each = fabric->peers; each < fabric->peers + fabric->size; each++) {
        if (each->closing)
            sp_ucx.ucp_request_free(each->closing);
        each->closing = NULL;
    }
}

static void *if_pending(void *request)
{
    return UCS_PTR_IS_PTR(request) ? request : NULL;
}

static void cancel_receives(sp_fabric *fabric)
{
    for (posting *each = LIST_FIRST(&fabric->posted), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->request)
            sp_ucx.ucp_request_cancel(fabric->worker, each->request);
    }
    if (fabric->listening)
        sp_ucx.ucp_request_cancel(fabric->worker, fabric->listening);
}

static void destroy_worker(sp_fabric *fabric)
{
    cancel_receives(fabric);
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (peer *each = fabric->peers; each < fabric->peers + fabric->size; each++)
        if (each->endpoint)
            each->closing = if_pending(sp_ucx.ucp_ep_close_nbx(each->endpoint, &force));
    finish_requests(fabric);
    sp_ucx.ucp_worker_destroy(fabric->worker);
    fabric->worker = NULL;
}

/* A closed endpoint alone would tell a peer on this host nothing while this process lives. */
void sp_fabric_abort(sp_fabric *fabric, const sp_error *cause)
{
    if (fabric->heard_abort)
        memcpy(fabric->said, fabric->heard, sizeof fabric->said);
    else
        snprintf(fabric->said, sizeof fabric->said, "rank %d failed: %.900s", fabric->rank,
                 cause->message);
    /* The rank at fault also tells strangers. If every rank did, all would connect to all. */
    for (int rank = 0;
         cause->code != SP_ABORTED && cause->code != SP_DEADLINE && rank < fabric->size; rank++)
        if (rank != fabric->rank)
            reach(fabric, &fabric->peers[rank]);
    const ucp_request_param_t options = {0};
    for (peer *each = fabric->peers; each < fabric->peers + fabric->size; each++)
        if (each->endpoint && each->loss == UCS_OK)
            each->closing = if_pending(sp_ucx.ucp_tag_send_nbx(
                each->endpoint, fabric->said, strlen(fabric->said), ABORT_TAG, &options));
    finish_requests(fabric);
    destroy_worker(fabric);
}

static void free_postings(posting *first)
{
    for (posting *next; first; first = next) {
        next = LIST_NEXT(first, link);
        free(first);
    }
}

/* A peer may still lack the end of what this rank sent. */
static void flush_endpoints(sp_fabric *fabric)
{
    const ucp_request_param_t options = {0};
    for (peer *each = fabric->peers; each < fabric->peers + fabric->size; each++)
        if (each->endpoint && each->loss == UCS_OK)
            each->closing = if_pending(sp_ucx.ucp_ep_flush_nbx(each->endpoint, &options));
    finish_requests(fabric);
}

void sp_fabric_close(sp_fabric *fabric)
{
    if (fabric->worker && fabric->connected) {
        flush_endpoints(fabric);
        destroy_worker(fabric);
    } else if (fabric->worker) {
        cancel_receives(fabric);
        sp_ucx.ucp_worker_destroy(fabric->worker);
    }
    if (fabric->registered_bytes)
        sp_ucx.ucp_mem_unmap(fabric->context, fabric->registered);
    if (fabric->context)
        sp_ucx.ucp_cleanup(fabric->context);
    free_postings(LIST_FIRST(&fabric->posted));
    free_postings(LIST_FIRST(&fabric->spare));
    for (int i = 0; i < fabric->size; i++)
        free(fabric->peers[i].address);
    free(fabric->peers);
    free(fabric->address);
    free(fabric);
}
