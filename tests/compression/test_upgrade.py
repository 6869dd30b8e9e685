"""A team upgrades Shrinkship, and its apps in the field do not."""

import safetensors.torch

import shrinkship as ss
from tests.formats.old_bridge import run_old_app
from tests.formats.released import VERSIONS
from tests.formats.training import RECIPE, rows_of, untrained_teacher


def test_the_same_teacher_compressed_again_reaches_an_app_on_the_first_bridge(server, tmp_path):
    shipped, teacher = ss.Family.load(VERSIONS[0] / "family"), untrained_teacher()
    teacher.load_state_dict(safetensors.torch.load_file(shipped.paths[shipped.record.teacher.weights.sha256]))
    rows = rows_of(teacher)
    server.ship("kept", shipped)
    config = server.device_json(tmp_path / "device.json", "kept")
    assert run_old_app(config, tmp_path / "cache", "kept").status == "activated"

    family = ss.compress(teacher, train=rows, val=rows, seed=1, **RECIPE | {"max_minutes": 0.05})
    assert family.record.variants[0].signed.sample.checks
    release = server.ship("kept", family)
    surest = teacher(rows[0]).softmax(1).amax(1).argmax()
    app = run_old_app(config, tmp_path / "cache", "kept", [rows[0][surest, None].numpy()])
    assert (app.release, app.outputs[0].argmax()) == (release, rows[1][surest])
