"""Losses, schedules, averages and metrics, against worked values and plain computations."""

import math
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from torch import tensor
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from lib import agc, head, losses
from lib.ema import EMA
from lib.run import Metrics
from lib.schedules import Schedule, default_warmup, preference_lr

# fmt: off
LOGITS = [[0.5, 2.0, -1.0, 1.25, 0.0, 3.5], [1.0, -0.5, 4.0, 0.25, 2.5, -2.0],
          [-1.5, 0.75, 0.0, 3.0, 1.0, 0.5]]
REF_LOGITS = [[0.0, 2.25, -1.0, -0.5, 0.5, 1.0], [1.0, 0.0, 3.5, 0.25, 4.25, -1.0],
              [-1.0, 0.75, 1.5, 1.0, 1.0, 0.0]]
GRADIENT = [[-0.107854, 0.283695, 0.0, -0.096101, -0.044444, -0.054739],
            [0.0, -0.044444, -0.214218, 0.0, 0.205884, -0.088889],
            [-0.044444, -0.206129, 0.200574, 0.011111, 0.0, 0.044444]]
METRICS = {"loss": 1.0839, "pref_loss": 0.969317, "chosen_win": 0.777778, "margin_win": 0.166667,
           "mean_delta": 0.75, "median_delta": 0.75, "active_weight": 0.520833,
           "mse_elem": 0.222222, "mse_tgt_tokenwise": 0.513889}
COSINE = {0: 0.05, 1: 0.1, 5: 0.5, 10: 1.0, 32: 0.85967, 55: 0.5, 86: 0.058526, 88: 0.05,
          100: 0.05, 150: 0.05}
SGDR = {0: 0.05, 5: 0.5, 10: 1.0, 20: 0.5, 29: 0.05, 30: 1.0, 50: 0.5, 69: 0.05, 70: 1.0,
        110: 0.5, 150: 1.0}
# fmt: on


@pytest.mark.parametrize("parts", [[[0, 1, 2]], [[0], [], [1, 2]]])
def test_ftpo_whole_and_in_shares(parts):
    logits, tally = tensor(LOGITS, requires_grad=True), Metrics()
    chosen, rejected = [[0, 3, 5], [2], [1, 3]], tensor([1, 4, 2])
    for rows in parts:
        pairs = [(token, i) for i, row in enumerate(rows) for token in chosen[row]]
        ids, owners = tensor(pairs, dtype=torch.long).view(-1, 2).T
        totals = (3, 6) if len(parts) > 1 else None
        loss, metrics = losses.ftpo(
            logits[rows], tensor(REF_LOGITS)[rows], rejected[rows], ids, owners, totals=totals
        )
        loss.backward()
        tally.median(median_delta=metrics.pop("median_delta"))
        for name, value in (metrics | {"loss": loss}).items():
            (tally.mean if value.ndim else tally.sum)(**{name: value})
    assert tally.reduce() == pytest.approx(METRICS, abs=1e-6)
    assert_close(logits.grad, tensor(GRADIENT), atol=1e-6, rtol=0)


def test_ppo():
    logp, old = tensor([-1.0, -0.5, -2.0, -0.25, -3.0]), tensor([-1.5, -0.5, -1.5, -0.125, -3.5])
    advantages = tensor([1.0, -2.0, 0.5, -1.0, -0.5])
    assert losses.ppo(logp, old, advantages, 0.2).mean().item() == pytest.approx(0.440718, abs=1e-6)
    values, returns = tensor([0.5, 0.0, 1.0, -1.0, 0.25]), tensor([1.0, -1.0, 1.5, -0.5, 0.0])
    assert losses.value_error(values, returns).mean().item() == pytest.approx(0.3625)


def test_preference_losses():
    logp, ref, lengths = tensor([[-4.0, -9.0]]), tensor([[-6.0, -8.0]]), tensor([[2.0, 4.0]])
    softplus = lambda x: math.log(1 + math.exp(x))  # noqa: E731
    assert losses.dpo(logp, ref, 0.5).item() == pytest.approx(softplus(-1.5))
    smoothed = 0.9 * softplus(-1.5) + 0.1 * softplus(1.5)
    assert losses.dpo(logp, ref, 0.5, 0.1).item() == pytest.approx(smoothed)
    assert [losses.hinge(logp, ref, beta).item() for beta in (0.25, 0.5)] == [0.25, 0]
    assert losses.ipo(logp, ref, lengths, 0.25).item() == pytest.approx((1.25 - 2) ** 2)
    assert losses.simpo(logp, lengths, 2, 0.2).item() == pytest.approx(softplus(-0.3))


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_a_discounted_sum_of_errors(seed):
    torch.manual_seed(seed)
    n, (gamma, lam) = seed * 3 + 1, torch.rand(2).tolist()
    rewards, values = torch.randn(n), torch.randn(n)
    errors = [
        rewards[t] + (gamma * values[t + 1] if t + 1 < n else 0) - values[t] for t in range(n)
    ]
    expected = [sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(n)]
    assert_close(losses.gae(rewards, values, gamma, lam), torch.stack(expected))


def test_standardise():
    result = losses.standardise(tensor([[0.0, 2.0], [5.0, 5.0]]))
    assert_close(result, tensor([[-1.0, 1.0], [0.0, 0.0]]), atol=1e-3, rtol=0)


def test_divergences_and_entropy():
    torch.manual_seed(0)
    student, teacher = 3 * torch.randn(2, 6, 11)
    q, p = Categorical(logits=student), Categorical(logits=teacher)
    m = Categorical((q.probs + p.probs) / 2)
    assert_close(losses.forward_kl(student, teacher), kl_divergence(p, q))
    assert_close(losses.reverse_kl(student, teacher), kl_divergence(q, p))
    assert_close(
        losses.jensen_shannon(student, teacher), (kl_divergence(p, m) + kl_divergence(q, m)) / 2
    )
    assert_close(losses.entropy(student), q.entropy())


@pytest.mark.parametrize(
    "kind, expected",
    [
        ("cosine", COSINE),
        ("sgdr", SGDR),
        ("linear", {5: 0.5, 19: 0.9, 99: 0.05}),
        ("constant", {5: 0.5, 99: 1}),
    ],
)
def test_schedules(kind, expected):
    schedule = Schedule(kind, 100, warmup_steps=10, cycle_length=20)
    assert {step: schedule(step) for step in expected} == pytest.approx(expected, abs=1e-6)
    assert [default_warmup(steps) for steps in (1, 100, 10**6)] == [0, 10, 1000]


@pytest.mark.parametrize(
    "wrong",
    [
        dict(warmup_steps=-1),
        dict(warmup_steps=10),
        dict(min_rate=1.1),
        dict(cycle_length=0),
        dict(t_mult=0.5),
    ],
)
def test_schedules_refuse(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Schedule("cosine", 10, **wrong)


def test_agc():
    weight, calm, unused = tensor([[3.0, 0.0], [0.0, 4.0]]), tensor([100.0]), tensor([1.0])
    weight.grad, calm.grad = tensor([[0.6, 0.0], [0.0, 0.8]]), tensor([0.5])
    agc.clip_([weight, calm, unused], 0.01)
    assert_close(weight.grad, tensor([[0.03000597, 0.0], [0.0, 0.04000796]]), atol=1e-8, rtol=0)
    assert calm.grad.item() == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ema(dtype):
    weight = torch.ones(1, dtype=dtype)
    average = EMA({"w": weight}, 0.999)
    weight += 1
    for _ in range(1000):
        average.update()
    assert average.shadow["w"].item() == pytest.approx(1.632305, abs=1e-5)


@pytest.mark.parametrize(
    "name, check",
    [
        ("losses", "losses.dpo(torch.ones(1, 2), torch.ones(1, 2)) == math.log(2)"),
        ("schedules", "schedules.Schedule('linear', 10)(5) == 0.5"),
        ("ema", "ema.EMA({'w': torch.ones(1)}).shadow['w'] == 1"),
        ("agc", "agc.clip_([w := torch.ones(1)]) or w == 1"),
    ],
)
def test_works_alone_in_an_empty_folder(name, check, tmp_path):
    shutil.copy(ROOT / f"lib/{name}.py", tmp_path)
    code = f"import math, torch, {name}; assert {check}"
    subprocess.run([sys.executable, "-E", "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("decay", [0.0, 0.9, 1.0])
def test_a_debiased_average_forgets_where_it_began(decay):
    weight, seen = torch.full([1], 1000.0), [1.0, 5.0, 2.0]
    average = EMA({"w": weight}, decay, debias=True)
    for value in seen:
        weight.fill_(value)
        average.update()
    shares = [decay**2, decay, 1]
    expected = sum(s * v for s, v in zip(shares, seen, strict=True)) / sum(shares)
    assert average.shadow["w"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "width, steps, published",
    [(4096, 480, 5e-7), (4096, 2100, 5e-7), (2048, 950, 1e-6), (576, 950, 1e-6), (4096, 900, 3e-7)],
)
def test_the_default_preference_rate_is_near_published_ones(width, steps, published):
    assert published / 2 <= preference_lr(width, steps) <= published * 2
    assert preference_lr(width, 10) > 4 * preference_lr(width, 1000)


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_the_lean_log_probability_equals_the_plain_one(rows):
    torch.manual_seed(rows)
    logits, targets = (5 * torch.randn(rows, 50)).requires_grad_(), torch.randint(50, [rows])
    weights = torch.randn(rows)
    ours, plain = head.token_logp(logits, targets), logits.log_softmax(-1)[range(rows), targets]
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(y, logits, weights) for y in (ours, plain)))


def test_metrics_do_what_their_call_says():
    metrics = Metrics()
    for values in (torch.ones(3), torch.ones(0), torch.ones(5)):
        metrics.mean(scalar=values.mean(), nothing=values[values > 1], median_like=values * 2)
        metrics.sum(total=values.sum())
    assert metrics.reduce() == {"scalar": 1, "median_like": 2, "total": 8}
