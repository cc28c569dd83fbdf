from stepwire.cli import main


def test_the_doctor_lists_each_devices_gids_and_reaches_a_server(fabric, capsys):
    main(["doctor", fabric.url, "--timeout=60"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for device, address in (("rxe0", "192.0.2.1"), ("rxe1", "192.0.2.2")):
        (line,) = [line for line in lines if line.startswith(f"ok RDMA: {device} port 1")]
        assert f"{address} (RoCE v2)" in line
    assert lines[-1] == f"ok {fabric.url}: it answers; no tables"
