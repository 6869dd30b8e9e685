import torch

from shrinkship.compression.export.executorch.calibration import BINS, best_range


def range_for(values):
    low, high = float(values.min()), float(values.max())
    return best_range(values.histc(BINS, low, high), low, high)


def test_an_even_spread_keeps_its_whole_range():
    assert range_for(torch.linspace(-1, 3, 10_000)) == (-1, 3)


def test_a_lone_outlier_is_clipped():
    values = torch.rand(4_000_000)
    values[0] = 20
    assert 1 < range_for(values)[1] < 10
