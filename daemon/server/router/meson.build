server_sources += files('change.c', 'find_route.c', 'list_transfers.c', 'plan_reshard.c',
  'service.c', 'transfer_list.c')
