import json

from megatron_lite.formats.checkpoint.format import Manifest, read_manifest, write_manifest
from megatron_lite.formats.source import HubDetails, Progress


def test_a_manifest_stores_only_the_details_that_are_known(tmp_path):
    stored = {"family": "llama", "config": {}, "datasets": ["them/chats"]}
    write_manifest(tmp_path, Manifest({}, Progress(), hub_details=HubDetails(**stored)))
    assert json.loads((tmp_path / "checkpoint.json").read_text())["hub_details"] == stored
    assert read_manifest(tmp_path).hub_details == HubDetails(**stored)
