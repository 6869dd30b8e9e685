"""The real server on loopback, for the Kotlin tests: `python publisher.py FOLDER`, with the repository on PYTHONPATH.

It prints the server's URL. Each line that it then reads is a command in JSON, and gets one line back. It stops the
server when its input ends, so it does not outlive a JVM that was killed.
"""

import json
import sys
from pathlib import Path

from msgspec.structs import replace

from shrinkship import keys
from shrinkship.family import Family
from shrinkship_bridge import runtimes
from shrinkship_bridge.protocol.basics import decode
from shrinkship_bridge.rules.journal import Journal
from shrinkship_bridge.rules.state import State
from tests.bridge.app import App, X
from tests.families import SPECS, Spec, make_family
from tests.servers import serving


class Publisher(App):
    def ship(self, specs=(), wrong=None, min_release=0, percent=100):
        """`wrong` names a variant whose signed sample is not its output."""
        version = len(self.families) + 1
        family = make_family(self.folder / f"v{version}", version, [Spec(**each) for each in specs] or SPECS)
        variants = tuple(_spoiled(each) if each.signed.name == wrong else each for each in family.record.variants)
        self.families[version] = Family(replace(family.record, variants=variants), family.paths)
        self.release(self.families[version], percent, min_release)
        self.config()
        return self.variant(version, variants[0].signed.name).file.sha256

    def ask(self, call, arguments=(), **options):
        getattr(self.server.client, call)(self.name, *arguments, **options)

    def table(self, view):
        self.server.close_day()
        return json.loads(getattr(self.server.client, view)(self.name).to_json(orient="records"))

    def make_bundle(self, release):
        return str(self.bundle(release))

    def trust_another_key(self):
        keys.make_key(self.folder / "other.pem")
        self.keys = [self.folder / "other.pem"]
        self.config()

    def python_output(self, release, variant):
        path = self.families[release].paths[self.variant(release, variant).file.sha256]
        return runtimes.load("onnxruntime", path)([X])[0].ravel().tolist()

    def python_device(self, update):
        """The Python bridge, on the cache that the Kotlin one uses. It leaves samples and a trial in the journal."""
        with self.open() as model:
            if update:
                model.update()
                model.reload()
            model.record_outcome("accepted")
            return {"release": model.release, "output": model.run(X)[0].ravel().tolist()}

    def python_files(self):
        """What Python reads in the state file and the journal."""
        state = decode((self.cache / "state.json").read_bytes(), State, "the state")
        journal = decode((self.cache / "reports.json").read_bytes(), Journal, "the journal")
        return {"blocks": len(state.blocks), "trials": len(journal.trials), "usage": len(journal.usage)}


def _spoiled(variant):
    sample = replace(variant.signed.sample, outputs=((1e6,) * 10,))
    return replace(variant, signed=replace(variant.signed, sample=sample))


def main(folder):
    replies, sys.stdout = sys.stdout, sys.stderr
    publishers = {}
    with serving(folder) as server:
        print(server.url, file=replies, flush=True)
        for command in map(json.loads, sys.stdin):
            model, url = command["model"], command["url"]
            publisher = publishers.setdefault(model, Publisher(server, url, model, folder / model))
            try:
                reply = {"value": getattr(publisher, command["do"])(**command["options"])}
            except Exception as error:  # it fails one test, and the server stays up for the others
                reply = {"error": repr(error)}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
