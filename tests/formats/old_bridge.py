"""An app on the Python bridge exactly as 0.1.0 released it, in a process of its own.

`bridges/0.1.0.zip` is that release's `mobile_bridge/python`. Python imports it as it is, and it is never rewritten.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import msgspec

ARCHIVE = Path(__file__).parent / "bridges/0.1.0.zip"


def run_old_app(config, cache, model, inputs=(), *, profile=None, days_later=0):
    """Launch the app, update, reload, and run the model once on `inputs`, a list of arrays.

    `config` is a `DeviceConfig` or the path of a device.json. The result has the update's `status`, `reason`,
    `patched` and `downloaded_bytes`, and then the model's `release`, `variant`, `assets` and `outputs`. `outputs` is
    None if no model is ready or no inputs were given.
    """
    with TemporaryDirectory() as folder:
        if isinstance(config, msgspec.Struct):
            Path(folder, "device.json").write_bytes(msgspec.json.encode(config))
            config = Path(folder, "device.json")
        answer = Path(folder, "answer")
        request = pickle.dumps((str(config), str(cache), model, list(inputs), profile, days_later))
        environment = os.environ | {"PYTHONPATH": str(ARCHIVE)}
        done = subprocess.run(
            [sys.executable, "-P", __file__, answer], input=request, env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return pickle.loads(answer.read_bytes())


def _app(config, cache, name, inputs, profile, days_later):
    import time

    from shrinkship_bridge.device import Clock

    import shrinkship_bridge

    assert Path(shrinkship_bridge.__file__).is_relative_to(ARCHIVE), "this is today's bridge"
    clock = Clock(lambda: time.time() + days_later * 24 * 3600)
    with shrinkship_bridge.Bridge.from_config(config, cache, profile=profile, clock=clock).model(name) as model:
        update = model.update()
        if update.status == "pending":
            model.reload()
        return SimpleNamespace(
            status=update.status,
            reason=update.reason or model.reason,
            patched=update.patched,
            downloaded_bytes=update.downloaded_bytes,
            release=model.release,
            variant=model.variant,
            assets=model.assets,
            outputs=model.run(*inputs) if model.ready and inputs else None,
        )


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(_app(*pickle.load(sys.stdin.buffer))))
