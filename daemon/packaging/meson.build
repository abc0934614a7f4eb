# systemd looks under lib/ on every architecture.
unit_folder = 'lib/systemd/system'
install_paths = {
  'bindir': get_option('prefix') / get_option('bindir'),
  'sysconfdir': get_option('prefix') / get_option('sysconfdir'),
}
foreach unit : ['shardpland.service', 'shardplan-worker@.service']
  configure_file(input: unit + '.in', output: unit, configuration: install_paths,
    install_dir: unit_folder)
endforeach
install_data('shardpland.socket', install_dir: unit_folder)
install_data('sysusers.conf', rename: 'shardplan.conf', install_dir: 'lib/sysusers.d')
meson.add_install_script('install-config', install_paths['sysconfdir'] / 'shardplan',
  files('shardpland.conf'))

# The programs print their own manuals, from the tables that they parse options with.
custom_target(output: 'shardplan.1', command: [shardplan, 'manual', 'man'], capture: true,
  install: true, install_dir: get_option('mandir') / 'man1')
custom_target(output: 'shardpland.8', command: [shardpland, '--manual'], capture: true,
  install: true, install_dir: get_option('mandir') / 'man8')
install_man('shardplan-worker.8')
custom_target('completion', output: 'shardplan', command: [shardplan, 'manual', 'bash'],
  capture: true, install: true, install_dir: get_option('datadir') / 'bash-completion/completions')
