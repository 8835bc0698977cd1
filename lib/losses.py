"""The losses, as pure functions of tensors. This file can be pasted into any project.

Shapes: B rows, N scored tokens, V vocabulary. A pair's (B, 2) is [chosen, rejected].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def token_logp(logits: Tensor, targets: Tensor) -> Tensor:  # (N, V), (N,) -> (N,)
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def entropy(logits: Tensor) -> Tensor:  # (N, V) -> (N,)
    logp = logits.float().log_softmax(-1)
    return -(logp.exp() * logp).sum(-1)


# Preference losses. Each returns one value per pair.


def margin(logp: Tensor, ref_logp: Tensor) -> Tensor:  # (B, 2), (B, 2) -> (B,)
    """How much more than the reference the policy prefers chosen to rejected."""
    chosen, rejected = (logp - ref_logp).unbind(-1)
    return chosen - rejected


def dpo(logp: Tensor, ref_logp: Tensor, beta: float = 0.1, smoothing: float = 0.0) -> Tensor:
    """arXiv 2305.18290, eq. 7. `smoothing` is the chance that a pair's labels are swapped."""
    z = beta * margin(logp, ref_logp)
    return -(1 - smoothing) * F.logsigmoid(z) - smoothing * F.logsigmoid(-z)


def hinge(logp: Tensor, ref_logp: Tensor, beta: float = 0.1) -> Tensor:
    """No gradient once a pair's margin has reached 1 / beta."""
    return F.relu(1 - beta * margin(logp, ref_logp))


def ipo(logp: Tensor, ref_logp: Tensor, lengths: Tensor, beta: float = 0.1) -> Tensor:
    """arXiv 2310.12036: regress the per-token margin to 1 / (2 beta)."""
    return (margin(logp / lengths, ref_logp / lengths) - 1 / (2 * beta)) ** 2


def simpo(logp: Tensor, lengths: Tensor, beta: float = 2.0, gamma: float = 0.5) -> Tensor:
    """arXiv 2405.14734: per-token log-probabilities, a target gap, and no reference."""
    chosen, rejected = (logp / lengths).unbind(-1)
    return -F.logsigmoid(beta * (chosen - rejected) - gamma)


def ftpo(
    logits: Tensor,  # (B, V) after each context
    ref_logits: Tensor,  # (B, V)
    rejected: Tensor,  # (B,) token ids
    chosen: Tensor,  # (K,) the chosen ids of all the rows, end to end
    row: Tensor,  # (K,) the row of each
    *,
    m: float = 2.0,
    lambda_mse: float = 0.4,
    lambda_mse_target: float = 0.05,
    tau: float = 1.0,
    totals: tuple[int, int] | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Final token preference optimisation, arXiv 2510.15061: the loss and its metrics.

    For a micro-batch, pass the whole batch's (B, K) as `totals`: the scalars are then shares,
    which add up to the batch's means. The other metrics hold a value per row or chosen token.
    """
    all_rows, all_chosen = totals or (len(rejected), len(chosen))
    all_targets = all_rows + all_chosen
    logits, rows = logits.float(), torch.arange(len(rejected), device=logits.device)

    def mean_per_row(values: Tensor) -> Tensor:  # (K,) -> (B,)
        zeros = logits.new_zeros(len(rows))
        return zeros.index_add(0, row, values) / zeros.index_add(0, row, torch.ones_like(values))

    # Lift each chosen logit above the rejected one, and let go once it is m ahead.
    delta = logits[row, chosen] - logits[row, rejected[row]]  # (K,)
    weight = ((m - delta) / m).clamp(0, 1)
    pref = mean_per_row(weight * F.softplus(m - delta)).sum() / all_rows

    # Tether every logit to the reference: the targets loosely, the rest tightly.
    drift = logits - ref_logits.float()  # (B, V)
    targets = torch.cat([rows, row]), torch.cat([rejected, chosen])
    target = F.relu(drift[targets].abs() - tau).square().sum() / all_targets
    rest = drift.index_put(targets, drift.new_zeros(())).square().sum()
    rest = rest / (all_rows * logits.shape[1] - all_targets)

    return pref + lambda_mse * rest + lambda_mse_target * target, {
        "pref_loss": pref,
        "mse_elem": rest,
        "mse_tgt_tokenwise": target,
        "chosen_win": mean_per_row((delta > 0).float()),
        "margin_win": (delta >= m).float(),
        "mean_delta": delta,
        "median_delta": delta,
        "active_weight": weight,
    }


# Reinforcement learning.


def ppo(logp: Tensor, old_logp: Tensor, advantages: Tensor, clip: float = 0.2) -> Tensor:
    """arXiv 1707.06347, eq. 7, negated. One value per token."""
    ratio = (logp - old_logp).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_error(values: Tensor, returns: Tensor) -> Tensor:
    return (values - returns).square()


def gae(rewards: Tensor, values: Tensor, gamma: float = 1.0, lam: float = 0.95) -> Tensor:
    """arXiv 1506.02438: the advantage of each token of one finished episode."""
    errors = rewards + gamma * F.pad(values[1:], (0, 1)) - values
    advantages = [0.0]
    for error in reversed(errors.tolist()):
        advantages.append(error + gamma * lam * advantages[-1])
    return rewards.new_tensor(advantages[:0:-1])


def standardise(values: Tensor) -> Tensor:
    """Over the last dimension. Over one prompt's samples, this is GRPO's advantage."""
    centred = values - values.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True).sqrt() + 1e-4)


# Divergences over the vocabulary, for distillation. Each takes logits: (N, V), (N, V) -> (N,).


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student): cover everything that the teacher might say."""
    logq, logp = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return (logp.exp() * (logp - logq)).sum(-1)


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(student || teacher): say nothing that the teacher would not."""
    return forward_kl(teacher, student)


def jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    logq, logp = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    mixture = torch.logaddexp(logq, logp) - math.log(2)
    return (forward_kl(mixture, logp) + forward_kl(mixture, logq)) / 2
