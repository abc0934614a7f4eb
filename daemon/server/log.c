#include "daemon/server/log.h"

#include "base/utf8.h"

#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static atomic_int lowest_priority = SP_LOG_INFO;
static atomic_uint dropped_lines;

void sp_log_set_level(sp_log_level level)
{
    lowest_priority = (int)level;
}

bool sp_log_is_on(sp_log_level level)
{
    return (int)level <= lowest_priority;
}

/* The variable is inherited by processes whose stderr goes elsewhere. */
static bool goes_to_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    char own[48];
    if (!stream || fstat(STDERR_FILENO, &file) != 0)
        return false;
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return strcmp(stream, own) == 0;
}

/* journald stamps the time itself. */
static size_t write_prefix(char *line, size_t size, sp_log_level level)
{
    if (goes_to_journal())
        return (size_t)snprintf(line, size, "<%d>", level);
    struct tm now;
    const size_t length = strftime(line, size, "%FT%TZ ", gmtime_r(&(time_t){time(NULL)}, &now));
    const char *word = level == SP_LOG_ERROR     ? "error: "
                       : level == SP_LOG_WARNING ? "warning: "
                                                 : "";
    return length + (size_t)snprintf(line + length, size - length, "%s", word);
}

void sp_log(sp_log_level level, const char *format, ...)
{
    if (!sp_log_is_on(level))
        return;
    /* A reader that has stalled must not stall the daemon. */
    if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, 0) != 1) {
        dropped_lines++;
        return;
    }
    char message[PIPE_BUF / 2], line[PIPE_BUF];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    size_t length = write_prefix(line, sizeof line, level);
    const unsigned dropped = atomic_exchange(&dropped_lines, 0);
    if (dropped)
        length += (size_t)sprintf(line + length, "(%u lines dropped) ", dropped);
    sp_printable_into(line + length, sizeof line - length, message);
    length += strlen(line + length);
    line[length++] = '\n';
    if (write(STDERR_FILENO, line, length) < 0)
        dropped_lines++;
}
