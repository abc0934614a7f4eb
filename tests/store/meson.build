test('store', executable('store_test', 'store_test.c', dependencies: [store_dep, cmocka]))
