#include "daemon/server/scrape.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_OPEN = 32, LONGEST_HEAD = 8192, TIMEOUT_MS = 10000 };

typedef struct scrape {
    sp_scrapes *owner;
    sp_chain link;
    uv_tcp_t stream;
    uv_timer_t timeout;
    uv_write_t write;
    sp_arena *arena;
    size_t length;
    char head[LONGEST_HEAD + 1];
} scrape;

static void free_scrape(uv_handle_t *timeout)
{
    scrape *ended = timeout->data;
    sp_arena_destroy(ended->arena);
    free(ended);
}

static void close_timeout(uv_handle_t *stream)
{
    uv_close((uv_handle_t *)&((scrape *)stream->data)->timeout, free_scrape);
}

static void end(scrape *open)
{
    if (uv_is_closing((uv_handle_t *)&open->stream))
        return;
    sp_chain_remove(&open->link);
    open->owner->count--;
    uv_close((uv_handle_t *)&open->stream, close_timeout);
}

static void on_timeout(uv_timer_t *timeout)
{
    end(timeout->data);
}

static void on_written(uv_write_t *write, int status)
{
    (void)status;
    end(write->handle->data);
}

static bool respond(void *context, sp_error *error)
{
    (void)error;
    scrape *open = context;
    sp_frame *frame = open->owner->frame;
    char *rest = open->head;
    const char *verb = strsep(&rest, " "), *path = rest ? strsep(&rest, " ?") : "";
    const bool head_only = strcmp(verb, "HEAD") == 0;
    const char *status = !head_only && strcmp(verb, "GET") != 0 ? "405 Method Not Allowed"
                         : strcmp(path, "/metrics") != 0        ? "404 Not Found"
                                                                : "200 OK";
    sp_text body = {open->arena};
    if (*status == '2')
        sp_metrics_write(frame->metrics, sp_frame_status(frame, open->arena), &body);
    else
        sp_text_puts(&body, "GET /metrics\n");
    char *head = sp_format(open->arena,
                           "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                           "\r\nContent-Length: %zu\r\nConnection: close\r\n\r\n",
                           status, body.length);
    const uv_buf_t parts[] = {{head, strlen(head)}, {body.bytes, body.length}};
    return uv_write(&open->write, (uv_stream_t *)&open->stream, parts, head_only ? 1 : 2,
                    on_written) == 0;
}

static void offer_room(uv_handle_t *stream, size_t wanted, uv_buf_t *room)
{
    (void)wanted;
    scrape *open = stream->data;
    *room = (uv_buf_t){open->head + open->length, LONGEST_HEAD - open->length};
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *room)
{
    (void)room;
    scrape *open = stream->data;
    if (count < 0) {
        end(open);
        return;
    }
    open->length += (size_t)count;
    if (!strstr(open->head, "\r\n\r\n") && !strstr(open->head, "\n\n"))
        return;
    uv_read_stop(stream);
    sp_error ignored;
    if (!(open->arena = sp_arena_create(0)) || !sp_guard(respond, open, &ignored))
        end(open);
}

void sp_scrapes_accept(void *context, int socket)
{
    sp_scrapes *scrapes = context;
    /* The oldest goes, so that silent connections cannot keep Prometheus out. */
    if (scrapes->count >= MAX_OPEN)
        end(SP_MEMBER(sp_chain_first(&scrapes->open), scrape, link));
    scrape *open = calloc(1, sizeof *open);
    if (!open) {
        close(socket);
        return;
    }
    open->owner = scrapes;
    scrapes->count++;
    sp_chain_append(&scrapes->open, &open->link);
    uv_tcp_init(scrapes->loop, &open->stream);
    uv_timer_init(scrapes->loop, &open->timeout);
    open->stream.data = open->timeout.data = open;
    uv_timer_start(&open->timeout, on_timeout, TIMEOUT_MS, 0);
    uv_tcp_open(&open->stream, socket);
    uv_read_start((uv_stream_t *)&open->stream, offer_room, on_read);
}

void sp_scrapes_close(sp_scrapes *scrapes)
{
    for (sp_chain *link; (link = sp_chain_first(&scrapes->open));)
        end(SP_MEMBER(link, scrape, link));
}
