test('base', executable('base_test', 'base_test.c', dependencies: [base_dep, cmocka]))
