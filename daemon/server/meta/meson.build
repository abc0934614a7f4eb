server_sources += files('answer_graph.c', 'answer_op.c', 'describe.c', 'service.c')
