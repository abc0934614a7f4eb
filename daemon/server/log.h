/* One line to stderr for each event, with the priority prefix that journald reads. */
#pragma once

#include "base/error.h"

/* syslog's priorities. */
typedef enum sp_log_level {
    SP_LOG_ERROR = 3,
    SP_LOG_WARNING = 4,
    SP_LOG_INFO = 6,
    SP_LOG_DEBUG = 7,
} sp_log_level;

void sp_log_set_level(sp_log_level level);
bool sp_log_is_on(sp_log_level level);
/* For any thread. Control characters are escaped, so users' text cannot forge a line. */
void sp_log(sp_log_level level, const char *format, ...) SP_PRINTF(2);
