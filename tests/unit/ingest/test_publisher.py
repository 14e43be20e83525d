from dualplane.ingest.publisher import CoreMeter


def test_the_cost_of_decoding_stands_while_the_camera_is_down():
    meter = CoreMeter()
    readings = [(1, 0, True), (1.5, 5, True), (1.5, 50, False), (1.5, 60, True), (2.5, 65, True)]
    assert [meter.cores(cpu_s, now_s, reading=up) for cpu_s, now_s, up in readings] == [None, 0.1, 0.1, 0.1, 0.2]
