"""What W&B receives, read back from its offline files."""

import json

import pytest

from megatron_lite.monitoring.sinks.wandb import SENT_FILE
from tests.monitoring.logged_runs import run


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, across which a record may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        pieces += content[place + 7 : place + 7 + length]
        place += 7 + length
        if -place % 32768 < 7:
            place += -place % 32768
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.fixture
def wandb_launches(tmp_path, monkeypatch):
    """Makes each (steps, loss, further flags) an offline launch, and gives W&B's records."""
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    names = "--wandb-project p --wandb-exp-name trial --wandb-entity team"

    def launch(*launches):
        try:
            for number, (steps, loss, flags) in enumerate(launches):
                folder = tmp_path / f"launch{number}"
                run(tmp_path, steps, f"{names} --wandb-save-dir {folder} {flags}", loss)
                with (tmp_path / SENT_FILE).open("a") as file:
                    file.write('{"iteration": 9, "ki')  # as a kill may leave it
        finally:
            wandb.teardown()
        paths = sorted(tmp_path.glob("launch*/wandb/offline-run-*/*.wandb"))
        assert len(paths) == len(launches)
        return [record for path in paths for record in wandb_records(path)]

    return launch


def wandb_points(records, *keys):
    history = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    return [tuple(row[key] for key in keys) for row in history if keys[0] in row]


def test_an_offline_wandb_run_has_each_step_once_after_two_crashes(wandb_launches):
    records = wandb_launches(
        (range(1, 6), None, ""), (range(3, 4), None, ""), (range(3, 7), None, "")
    )
    runs = {
        (r.run.run_id, r.run.project, r.run.display_name, r.run.entity)
        for r in records
        if r.HasField("run")
    }
    assert [names[1:] for names in runs] == [("p", "trial", "team")]
    found = wandb_points(records, "loss/lm loss", "loss/iteration", "mine")
    assert found == [(step, step, 10 * step) for step in range(1, 7)]
    assert wandb_points(records, "val/lm loss", "val/iteration") == [(2, 2), (2, 4), (2, 6)]


def test_wandb_gets_steps_again_if_they_differ_or_go_to_another_project(wandb_launches, caplog):
    caplog.set_level("INFO", logger="megatron_lite")
    records = wandb_launches(
        (range(1, 6), None, ""), (range(3, 6), 5.0, ""), (range(5, 6), 5.0, "--wandb-project q")
    )
    found = wandb_points(records, "loss/lm loss", "loss/iteration")
    assert found[5:] == [(5, 3), (5, 4), (5, 5), (5, 5)]
    assert caplog.text.count("From step 3 the losses differ") == 1
