import known
import pytest
import torch

import torch_pathint as tp


def test_plot_shows_the_batch_member_asked_for():
    post = tp.solve(known.c().replace(start=known.vector(1.0, 0.5)[:, None]))
    (panel,) = post.plot(samples=2, member=1).axes
    lines = {line.get_label(): line.get_ydata().tolist() for line in panel.lines}
    assert lines["mean"] == post.mean[:, 1, 0].tolist()
    assert lines["observed"][:2] == [1.1, 0.8]
    assert len(panel.collections) == 2  # the band and the density


def test_to_xarray():
    post = tp.solve(known.g(), tp.Gaussian(), times=[1, 2])
    data = post.to_xarray(draws=50, seed=0)
    assert dict(data.x.sizes) == {"chain": 1, "draw": 50, "time": 2, "state": 2}
    assert torch.equal(torch.tensor(data.x.sel(chain=0, time=2).values), post.sample(50, seed=0)[1])
    assert data.log_z == post.log_z.item()


def test_compare(capsys):
    wall = known.brownian(terminal=lambda x: torch.where(x < 0, torch.inf, 0))
    grid, refused = tp.compare(wall, [tp.Grid(), tp.Kalman()])
    _, first, second = capsys.readouterr().out.splitlines()
    assert float(first.split()[1]) == pytest.approx(grid.log_z.item(), abs=1e-6)
    assert refused is None
    assert "cannot see the wall" in second
