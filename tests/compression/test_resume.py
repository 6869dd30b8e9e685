import json

from shrinkship.compression.search.forecast import Progress
from shrinkship.compression.search.resume import Checkpoint, Journal, checkpoint_path

FIRST_RELEASE_JOURNAL = {
    "rungs": [
        {"reached": {"cost": 49000.0, "metric": 0.98, "seconds": 0}, "rate": 0.04, "history": []},
        {"reached": {"cost": 9300.0, "metric": 0.96, "seconds": 1.5}, "rate": 0.04, "history": ["narrower"]},
    ],
    "cycles_done": 2,
    "seconds": 4.0,
}


def test_a_search_that_the_first_release_left_is_carried_on_in_the_same_files(tmp_path):
    assert Journal.read(tmp_path) is None
    (tmp_path / "search.json").write_text(json.dumps(FIRST_RELEASE_JOURNAL))
    journal = Journal.read(tmp_path)
    assert journal.checkpoints[1] == Checkpoint(Progress(9300, 0.96, 1.5), 0.04, ("narrower",))
    assert checkpoint_path(tmp_path, 1).name == "rung-1.safetensors"
    journal.finish_cycle(tmp_path, 2)
    assert json.loads((tmp_path / "search.json").read_text()) == FIRST_RELEASE_JOURNAL | {
        "cycles_done": 3,
        "seconds": 6,
    }
