from tests.mqtt.chaos import FAULTS, run_chaos


def test_each_fault_once_loses_no_alarm_and_stores_no_duplicate(tmp_path):
    audit = run_chaos(tmp_path, rounds=len(FAULTS))
    assert audit.alarms > 5
    assert audit.duplicates_received > 0
    assert (audit.alarms_lost, audit.lost_otherwise) == (0, 0)
    assert (audit.duplicates_stored, audit.stale_states) == (0, 0)
    for name in ("sender", "fleet"):
        assert "Traceback" not in (tmp_path / f"{name}.log").read_text()
