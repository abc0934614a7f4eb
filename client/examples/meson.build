examples = [executable('plan', 'plan.c', dependencies: libshardplan_dep),
  executable('launcher', 'launcher.c', dependencies: libshardplan_dep)]
