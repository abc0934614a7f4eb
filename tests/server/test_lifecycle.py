def test_status_reaches_stock_clients_and_the_cli(daemon, cli):
    assert daemon.status().pid == daemon.process.pid == cli.json("status")["pid"]
