"""The code of the README, the guides and the rollout reference, taken from the pages, against a real server."""

import csv
import os
import re
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shrinkship as ss
from shrinkship.recipe import read_recipe
from shrinkship_registry.errors import AccessError
from shrinkship_registry.registry import Registry
from tests.docs.pages import ROOT, follow, tokens
from tests.families import make_family
from tests.field import add_trials, add_usage, cell, timings
from tests.servers import serving


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    (tmp_path / "mes modèles").mkdir()
    monkeypatch.chdir(tmp_path / "mes modèles")
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """Release 1 is live, and 2 and 3 are published."""
    folder = tmp_path_factory.mktemp("staged")
    with serving(folder) as server:
        server.ship("digits", make_family(folder, 1))
        for version in 2, 3:
            server.publish("digits", make_family(folder, version))
        yield server


def follow_as(role, page, server):
    token = server.client.create_token(role, role)
    Path(f"{role}.token").write_text(token)
    names = {"url": server.url, "token": token}
    return follow(page, server.url, names), names


def test_an_app_team_ships_a_model_and_its_update_and_then_does_as_the_readme_does(tmp_path, monkeypatch):
    compress = ss.compress
    monkeypatch.setattr(ss, "compress", lambda *given, **named: compress(*given, **named | {"max_minutes": 0.02}))
    with serving(tmp_path) as server:
        Path("shrinkship-home").symlink_to(server.home)
        names = {}
        follow("docs/guides/apps.md", server.url, names)
        assert (names["result"].status, names["scores"].argmax()) == ("activated", names["labels"][0])
        assert names["model"].release == 2
        assert names["update"].record.parent
        assert Path("app/digits/manifest.json").is_file()

        names["model"].close()
        shutil.rmtree("models")
        given = {name: names[name] for name in ("teacher", "train", "val", "image")}
        given |= {"url": server.url, "token": server.token}
        # The call is the guide's over again, so only its arguments are checked.
        monkeypatch.setattr(ss, "compress", mock.create_autospec(compress, return_value=names["family"]))
        follow("README.md", server.url, given)
        assert (given["model"].release, given["scores"].argmax()) == (3, names["labels"][0])


def test_the_recipe_on_its_page_is_valid():
    [recipe] = (each.content for each in tokens("docs/reference/recipes.md") if each.info == "toml")
    Path("recipe.toml").write_text(recipe)
    Path("model.py").write_text("def load_teacher(): ...\ndef validation_loader(): ...\n")
    Path("data").mkdir()
    np.savez("data/train.npz", inputs=[[0.0]], labels=[0])
    assert [tier.name for tier in read_recipe(Path("recipe.toml")).options["tiers"]] == ["entry", "flagship"]


def test_ops_stage_halt_and_roll_back_by_tier(staged):
    printed, names = follow_as("operator", "docs/guides/ops.md", staged)
    page = (ROOT / "docs/guides/ops.md").read_text("utf-8")
    assert "entry: stable 1, withdrawn 2\nflagship: stable 2\n" in printed["shrinkship status digits"]
    assert re.sub(r"(?<=contract )\w+", "34d7f117deca", printed["shrinkship status digits"]) in page
    assert [each.chip for each in staged.client.rollouts("digits")[0].denials] == ["mt6765"]

    # The reference's examples go on from where the guide ends.
    printed = follow("docs/reference/rollouts.md", staged.url, names)
    page = (ROOT / "docs/reference/rollouts.md").read_text("utf-8")
    assert printed["shrinkship tiers edit digits flagship --min-ram-mb 3000"].partition("digits, contract")[0] in page
    [state] = staged.client.rollouts("digits")
    assert [(tier.rule.min_ram_mb, tier.candidate) for tier in state.tiers] == [(0, None), (6000, 3)]
    assert names["preview"].after.tiers[1].rule.min_ram_mb == 4000
    assert [(each.chip, each.os) for each in state.denials] == [(None, "android-14")]


def test_an_analyst_finds_the_chip_that_got_slower(staged):
    rng = np.random.default_rng(0)
    with closing(Registry.open(staged.location)) as registry:
        for release, chip, ms in (1, "sm8550", 10), (2, "sm8550", 10), (1, "mt6765", 30), (2, "mt6765", 45):
            where = cell(model="digits", release=release, chip=chip)
            add_usage(registry, timings(rng, 50, ms), where)
            add_trials(registry, 20, where)
    printed, names = follow_as("analyst", "docs/guides/analysts.md", staged)
    first = printed["shrinkship compare digits 1 2 --by chip"].splitlines()[1].split()
    assert (first[0], "slower" in first) == ("mt6765", True)
    assert names["slower"].chip.tolist() == ["mt6765"]
    assert names["by_day"].p50_ms.tolist() == pytest.approx([30, 45], rel=0.1)
    assert [row["release"] for row in csv.DictReader(Path("latency.csv").read_text().splitlines())] == ["1", "2"]


def test_whoever_runs_the_server_gives_out_tokens_and_restores_a_backup(tmp_path):
    with serving(tmp_path) as server:
        server.ship("digits", make_family(tmp_path, 1))
        Path("shrinkship-home").symlink_to(server.home)
        follow("docs/guides/server.md", server.url, {})
        assert ss.Client(server.url, Path("publisher.token").read_text()).whoami().role == "publisher"
        with pytest.raises(AccessError):
            ss.Client(server.url, Path("operator.token").read_text()).whoami()
    assert Path("restored-home/registry.db").is_file()
