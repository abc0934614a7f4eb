/* UCP's functions, loaded at run time.
 *
 * As it loads, UCX takes over fatal signals and SIGHUP and patches mmap, unless the environment
 * says otherwise. Linking it would run all that before any code of ours, in Python too. */
#pragma once

#include "base/error.h"

#include <ucp/api/ucp.h>

#define SP_UCX_FUNCTIONS(X)                                                                        \
    X(ucp_cleanup)                                                                                 \
    X(ucp_context_query)                                                                           \
    X(ucp_ep_close_nbx)                                                                            \
    X(ucp_ep_create)                                                                               \
    X(ucp_ep_flush_nbx)                                                                            \
    X(ucp_init_version)                                                                            \
    X(ucp_mem_map)                                                                                 \
    X(ucp_mem_unmap)                                                                               \
    X(ucp_request_cancel)                                                                          \
    X(ucp_request_check_status)                                                                    \
    X(ucp_request_free)                                                                            \
    X(ucp_tag_recv_nbx)                                                                            \
    X(ucp_tag_send_nbx)                                                                            \
    X(ucp_worker_arm)                                                                              \
    X(ucp_worker_create)                                                                           \
    X(ucp_worker_destroy)                                                                          \
    X(ucp_worker_get_address)                                                                      \
    X(ucp_worker_get_efd)                                                                          \
    X(ucp_worker_progress)                                                                         \
    X(ucp_worker_release_address)                                                                  \
    X(ucs_status_string)

#define SP_UCX_POINTER(name) __typeof__(name) *(name);
extern struct sp_ucx_functions {
    SP_UCX_FUNCTIONS(SP_UCX_POINTER)
} sp_ucx;
#undef SP_UCX_POINTER

/* Fills sp_ucx. The first call sets environment variables: make it before there are threads. */
bool sp_ucx_load(sp_error *error);
