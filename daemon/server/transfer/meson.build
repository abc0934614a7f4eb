server_sources += files('assignment.c', 'dispatch.c', 'jobs.c', 'local.c', 'meeting.c',
  'service.c', 'workers.c')
