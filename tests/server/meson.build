executable('probe_daemon', 'probe_daemon.c', dependencies: server_dep)
