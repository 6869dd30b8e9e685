"""What a worker reads again, and which offers it makes again."""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from sqlalchemy import event

from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.report import Reports, UsageReport, bucket_of
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally, bucket_measure
from shrinkship_registry.registry import Registry
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import FEW_CLASSES, Catalogue
from shrinkship_server.devices.reports import LOOK_UPS, Intake
from shrinkship_server.monitoring import metrics
from tests.families import CONTRACT, make_family
from tests.servers import phone

_names = (f"model{n}" for n in itertools.count())


class Worker:
    """A second worker on the server's registry, with two models of its own, that reads only when it is told to."""

    def __init__(self, server, folder):
        self.server, self.registry, self.models = server, Registry.open(server.location), [next(_names), next(_names)]
        for model in self.models:
            server.ship(model, make_family(folder))
        self.catalogue = Catalogue(self.registry)
        self.http = create_app(self.registry, self.catalogue).test_client()
        self.statements = []
        event.listen(self.registry.database, "before_cursor_execute", lambda *call: self.statements.append(call[2]))

    def offer(self, model, chip="sm8550"):
        url = self.server.offer_url(model, phone(chip=chip, max_p95_ms=5))
        return msgspec.json.decode(self.http.get(url.removeprefix(self.server.url)).data, type=Offer)

    def slow_trials(self, model, *chips):
        totals = Counter({"reports": 1, "verdict:slow": 1, bucket_measure(bucket_of(9)): 1})
        cells = [Cell(sums.today(), model, "trial", 1, "small", "entry", chip) for chip in chips]
        sums.add_tallies(self.registry, [Tally(cell, totals, phone().speed) for cell in cells] * 20)

    def read(self):
        self.statements.clear()
        self.catalogue.read()
        return list(self.statements)


@pytest.fixture
def worker(server, tmp_path):
    worker = Worker(server, tmp_path)
    yield worker
    worker.registry.close()


def offers_made():
    return metrics.OFFERS_MADE.collect()[0].samples[0].value


def test_a_check_in_runs_no_query_and_an_idle_refresh_runs_three(worker):
    assert worker.offer(worker.models[0]).stable.release == 1
    assert worker.statements == []
    assert len(worker.read()) == 3


def test_trials_make_new_offers_only_for_their_own_class(worker):
    asked = list(itertools.product(worker.models, ("slowchip", "otherchip")))
    assert {worker.offer(*each).stable.choices[0].variant for each in asked} == {"small"}
    worker.slow_trials(*asked[0])
    assert len(worker.read()) == 4
    before = offers_made()
    assert [worker.offer(*each).stable.choices[0].variant for each in asked] == ["large", "small", "small", "small"]
    assert offers_made() == before + 1


def test_a_change_makes_new_offers_only_for_its_own_model(worker, server, tmp_path):
    changed, _ = worker.models
    assert [worker.offer(model).stable.release for model in worker.models] == [1, 1]
    server.ship(changed, make_family(tmp_path / "second", 2))
    worker.read()
    before = offers_made()
    assert [worker.offer(model).stable.release for model in worker.models] == [2, 1]
    assert offers_made() == before + 1


def test_the_trials_of_many_classes_are_not_read_at_every_refresh(worker):
    worker.slow_trials(worker.models[0], *(f"chip{n}" for n in range(FEW_CLASSES + 1800)))
    assert any("class_trials" in each for each in worker.read())
    worker.slow_trials(worker.models[0], "chip0")
    assert len(worker.read()) == 3


def test_a_worker_is_ready_from_its_first_reading_on_whatever_the_database_does(worker, server):
    def rename(old, new):
        with worker.registry.database.begin() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    path = server.offer_url(worker.models[0]).removeprefix(server.url)
    rename("rollouts", "missing")
    try:
        worker.catalogue.refresh()
        assert worker.http.get("/ready").status_code == 200
        assert worker.offer(worker.models[0]).stable.release == 1
        late = Catalogue(worker.registry)
        http = create_app(worker.registry, late).test_client()
        assert [http.get(each).status_code for each in ("/health", "/ready", path)] == [200, 503, 503]
        assert http.get(path).headers["Retry-After"] == "5"
    finally:
        rename("missing", "rollouts")
    late.refresh()
    assert [http.get(each).status_code for each in ("/ready", path)] == [200, 200]


def test_reports_about_invented_releases_leave_connections_for_everything_else(worker):
    database, intake, taken = worker.registry.database, Intake(worker.registry, worker.catalogue), []
    event.listen(database, "checkout", lambda *_: taken.append(database.pool.checkedout()) or time.sleep(0.02))
    about = {"model": worker.models[0], "contract": CONTRACT.hash, "variant": "small", "profile": phone().to_segment()}
    reports = [UsageReport(**about, release=number, samples=(90,) * 16) for number in range(2, 22)]
    with ThreadPoolExecutor(len(reports)) as pool:
        list(pool.map(intake.accept, [Reports(worker.registry.app_key, (each,)) for each in reports]))
    assert max(taken) <= LOOK_UPS
