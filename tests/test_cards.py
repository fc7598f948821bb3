"""The environment makes the library believe in a smaller card."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from highway_ext import native
from highway_ext._core.loader import BUILT

from .cuda import H100_CLUSTERS

pytestmark = pytest.mark.skipif(not BUILT["architectures"], reason="needs a CUDA build")

ROOT = Path(__file__).parents[1]
NO_CLUSTERS = [0] * 17
H100 = "hopper", 132, 232448, H100_CLUSTERS
A100 = "ampere", 108, 166912, NO_CLUSTERS


@pytest.fixture
def believed(monkeypatch):
    def describe(real, tier="", card=""):
        monkeypatch.setenv("HIGHWAY_EXT_TIER", tier)
        monkeypatch.setenv("HIGHWAY_EXT_CARD", card)
        device = native._Device(getattr(native._Tier, real[0]), *real[1:3], True, real[3])
        found = native._within_limits(device)
        return found.tier.name, found.multiprocessors, found.shared_bytes, found.resident_clusters

    return describe


@pytest.mark.parametrize("real", [H100, A100])
def test_a_card_is_itself_by_default_and_a_cap_never_raises_its_tier(believed, real):
    assert believed(real) == believed(real, tier="hopper") == real


@pytest.mark.parametrize("tier", ["ampere", "basic", "Ampere"])
def test_a_cap_lowers_the_tier_alone(believed, tier):
    assert believed(H100, tier=tier) == (tier.lower(), 132, 232448, NO_CLUSTERS)


def test_another_card_has_its_own_tier_and_sizes(believed):
    assert believed(H100, card="ampere, 28, 101376") == ("ampere", 28, 101376, NO_CLUSTERS)
    assert believed(H100, "basic", "ampere,28,101376") == ("basic", 28, 101376, NO_CLUSTERS)


def test_a_slice_holds_only_the_clusters_that_fit_it(believed):
    assert believed(H100, card="hopper,7,232448")[3] == [0, 7, 3, 2, 1, 1, 1, 1] + [0] * 9


def test_an_unknown_tier_is_refused(believed):
    with pytest.raises(ValueError, match="HIGHWAY_EXT_TIER is 'ada', but basic, ampere or hopper"):
        believed(H100, tier="ada")


@pytest.mark.parametrize(
    "card",
    [
        "t4",
        "ampere,28",
        "ampere,28,101376,1",
        "turing,40,65536",
        "hopper,16,65536",
        "basic,0,65536",
        "basic,109,65536",
        "basic,40,64",
        "basic,40,166913",
        "basic,4294967336,65536",
    ],
)
def test_a_card_that_the_real_one_cannot_stand_for_is_refused(believed, card):
    with pytest.raises(ValueError, match=f"CARD is '{card}', but .* this card's ampere,108,166912"):
        believed(A100, card=card)


def test_an_h100_can_stand_for_each_card_of_the_script(believed):
    cards = re.findall(r'\]="\S+ (\S+)"', (ROOT / "scripts/cards").read_text())
    assert len(cards) == 5
    for card in cards:
        assert ",".join(map(str, believed(H100, card=card)[:3])) == card


def test_the_script_refuses_an_unknown_card_before_it_builds():
    done = subprocess.run([ROOT / "scripts/cards", "t4", "v100"], capture_output=True, text=True)
    assert done.returncode == 2 and "the card is 'v100'" in done.stderr and not done.stdout


def test_the_report_shows_the_cap(device):
    command, variables = [sys.executable, "-m", "highway_ext"], {"HIGHWAY_EXT_TIER": "basic"}
    report = subprocess.check_output(command, env=os.environ | variables, cwd=ROOT, text=True)
    assert "limited by HIGHWAY_EXT_TIER=basic" in report
    assert device == "cpu" or ("tier: basic" in report and "cluster" not in report)
