from pathlib import Path

from tests.support import train_on_ranks


def test_all_ranks_start_from_one_commit_of_a_hub_model(tmp_path):
    train_on_ranks(2, str(tmp_path), tmp_path / "logs", Path(__file__).with_name("hub_ranks.py"))
