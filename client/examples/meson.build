executable('plan', 'plan.c', dependencies: libshardplan_dep)
