subdir('lib')
subdir('cli')
subdir('examples')
