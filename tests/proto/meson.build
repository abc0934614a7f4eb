test('proto', executable('proto_test', 'proto_test.c', dependencies: [messages_dep, cmocka]))
