"""Trained generators in live mode."""

import numpy as np
import pytest

from holo_lab import Target
from holo_lab.core.errors import InputError
from holo_lab.models.aperture.shapes import rasterize_path
from holo_lab.ui.cli.main import main
from tests.support.untrained_models import save_untrained_model

TARGET = Target(rasterize_path([(20, 24)], 3.3, 48), shape_only=True)


@pytest.mark.parametrize("kind", ["cvae", "cgan"])
def test_live_mode_runs_the_generator_with_the_latent_vector(small_lab, kind):
    save_untrained_model(small_lab, kind)
    first = small_lab.live(TARGET, method=kind)
    frame_count = small_lab.session.bench.frame_count
    latents = [small_lab.interpolate_latent(kind, position) for position in (0, 0.999, 1, 0.5)]
    same, before, after, between = (small_lab.live(TARGET, method=kind, latent=latent) for latent in latents)
    assert small_lab.display.result is between and between.method == kind
    assert small_lab.session.bench.frame_count == frame_count
    np.testing.assert_array_equal(same.levels, first.levels)
    np.testing.assert_array_equal(between.latent, latents[3])
    assert np.linalg.norm(after.f - before.f) < 0.05 * np.linalg.norm(after.f - first.f)
    assert kind == "cvae" or ((latents[3] > 0) & (latents[3] < 1)).all()


def test_a_useless_model_and_its_results_are_not_reported_as_good(small_lab, capsys):
    save_untrained_model(small_lab, "cvae")
    (proposal,) = small_lab.propose(TARGET, method="cvae")
    for result in (small_lab.live(TARGET, method="cvae"), proposal, small_lab.show_alternative(proposal, TARGET, 1)):
        assert result.shortfall.causes == ("method",) and not result.reachable
        assert "no better than a dark frame" in result.verdict and "Within reach" not in result.verdict
    assert small_lab.propose(TARGET, method=proposal.shortfall.offered_method)[0].is_good
    assert main(["models", "--workspace", str(small_lab.workspace.root)]) == 0
    assert "no better than a dark frame" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"method": "cvae", "latent": [0, 1]}, "takes 16 real numbers"),
        ({"method": "cvae", "latent": np.full(16, np.nan)}, "takes 16 real numbers"),
        ({"latent": np.zeros(16)}, "no latent vector"),
        ({"method": "cgan"}, "no cgan model"),
    ],
)
def test_an_invalid_request_opens_no_device(small_lab, options, message_pattern):
    save_untrained_model(small_lab, "cvae")
    with pytest.raises(InputError, match=message_pattern):
        small_lab.live(TARGET, **options)
    assert small_lab.session.connected_bench is None
