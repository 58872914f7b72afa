import known
import pytest
import torch

import torch_pathint as tp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("problem", [known.b, known.f, known.g, known.h])
@pytest.mark.parametrize(
    "method",
    [tp.Kalman(), tp.Gaussian("corrected"), tp.Gaussian(solver="shooting"), tp.Particles(50_000)],
    ids=str,
)
def test_cuda_agrees_with_the_cpu(problem, method):
    cpu, gpu = (tp.solve(problem().to(device), method, seed=0) for device in ("cpu", "cuda"))
    assert gpu.log_z.is_cuda and gpu.cov.is_cuda and gpu.sample(2).is_cuda
    assert abs(gpu.log_z.cpu() - cpu.log_z) <= 1e-5 + 6 * (cpu.log_z_error or 0)


@pytest.mark.parametrize("compile", [False, True])
def test_annihilation_on_cuda(compile):
    run = tp.simulate(known.a().cuda(), 10**6, dt=0.01, annihilate=True, seed=0, compile=compile)
    assert run.compiled == compile
    assert abs(run.log_z - known.a_log_z(1)) < 4 * run.log_z_error
