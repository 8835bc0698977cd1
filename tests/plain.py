"""The objectives and their loop, one sequence at a time through the stock model.

Nothing here comes from lib.
"""

import copy
import math

import peft
import torch
import torch.nn.functional as F
from helpers import assistant, load_model, make_tokenizer, user

TOKENIZER = make_tokenizer()
TEXTS = [
    ("When does the tide turn?", "About every six hours.", "Never."),
    ("When does the tide fill the pond?", "As it rises.", "As it falls, and not before."),
    ("Why wood?", "A wooden tooth is cheap to replace, and it runs quietly.", "It is not."),
    ("Mud?", "It settles in still water.", "It settles the matter."),
    ("What rusts the bolts of the gates?", "Salt.", "The miller and the stones do."),
]
MAX_LENGTH = {"seq": 16, "sft": 200, "dpo": 200, "ftpo": 200}


def encode(text):
    return TOKENIZER.encode(text)


def rows(script, count=5):
    made = []
    for i, (prompt, good, bad) in enumerate(TEXTS[:count]):
        chat = [user(prompt), assistant(good)] + [user("Sure?"), assistant(bad)] * (i % 2)
        context = encode(TEXTS[0][0] + TEXTS[2][1])[: 6 + 5 * i]
        forms = {
            "seq": {"text": prompt + " " + good * (i % 3)},
            "sft": {"messages": chat},
            "dpo": {"prompt": prompt, "chosen": good, "rejected": bad},
            "ftpo": {
                "prompt_ids": context,
                "rejected_token_id": 50 + i,
                "chosen_ids": [*range(70, 71 + i)],
            },
        }
        made.append(forms[script])
    return made


def logps(model, ids):
    ids = torch.tensor(ids)
    return model(input_ids=ids[None, :-1]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def reply_logps(model, messages):
    ids, trained = [], []
    for message in messages:
        opening, body = (
            encode(f"<|im_start|>{message['role']}\n"),
            encode(message["content"] + "<|im_end|>"),
        )
        ids += opening + body + encode("\n")
        trained += [False] * len(opening) + [message["role"] == "assistant"] * len(body) + [False]
    return logps(model, ids)[torch.tensor(trained[1:])]


def seq(model, reference, rows):
    documents, length = [encode(row["text"]) + [1] for row in rows], MAX_LENGTH["seq"]
    pieces = [ids[i : i + length + 1] for ids in documents for i in range(0, len(ids) - 1, length)]
    return -torch.cat([logps(model, piece) for piece in pieces]).mean()


def sft(model, reference, rows):
    return -torch.cat([reply_logps(model, row["messages"]) for row in rows]).mean()


def dpo(model, reference, rows):
    def gain(row, side):
        chat = [user(row["prompt"]), assistant(row[side])]
        return reply_logps(model, chat).sum() - reply_logps(reference, chat).sum()

    margins = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])
    return -torch.sigmoid(0.1 * margins).log().mean()


def ftpo(model, reference, rows):
    pref, rest, target = [], [], []
    for row in rows:
        ids, r, chosen = (
            torch.tensor([row["prompt_ids"]]),
            row["rejected_token_id"],
            row["chosen_ids"],
        )
        y, y_ref = (m(input_ids=ids).logits[0, -1] for m in (model, reference))
        delta = y[chosen] - y[r]
        pref.append((((2 - delta) / 2).clamp(0, 1) * F.softplus(2 - delta)).mean())
        is_target = torch.isin(torch.arange(len(y)), torch.tensor([r, *chosen]))
        rest.append((y - y_ref)[~is_target] ** 2)
        target.append(((y - y_ref)[is_target].abs() - 1).clamp(min=0) ** 2)
    return torch.stack(pref).mean() + 0.4 * torch.cat(rest).mean() + 0.05 * torch.cat(target).mean()


def train(script, folder, rows, steps, lr, teacher=None, agc=0):
    """Full-batch steps at a constant rate: each one's loss, gradient norm and clipped gradients."""
    if (folder / "adapter_config.json").exists():
        base = load_model(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
        model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    else:
        model = load_model(folder, attn_implementation="eager")
    reference = copy.deepcopy(model).requires_grad_(False)
    weights = [w for w in model.parameters() if w.requires_grad]
    weights.sort(key=lambda w: w.ndim == 1)  # in the order of the scripts' parameter groups
    groups, head = [{"params": weights}], model.get_output_embeddings().weight
    if script == "ftpo" and head.requires_grad:
        others = [w for w in weights if w is not head]
        groups = [{"params": others}, {"params": [head], "lr": 3 * lr}]
        weights = [*others, head]
    optimizer, history = torch.optim.AdamW(groups, lr, weight_decay=0), []
    for step in range(1, steps + 1):
        loss = globals().get(script, script)(model, reference, rows)
        optimizer.zero_grad()
        loss.backward()
        with torch.no_grad():
            norm = math.sqrt(sum(w.grad.square().sum() for w in weights))
            for w in weights:
                w.grad *= min(1, 1 / (norm + 1e-6))
                if agc and w.grad.norm() > (limit := agc * (w.norm() + 1e-3)):
                    w.grad *= limit / (w.grad.norm() + 1e-6)
            history.append((loss.item(), norm, [w.grad.clone() for w in weights]))
            if len(groups) == 2:  # of FTPO's head, only tokens that are never chosen train
                banned = {row["rejected_token_id"] for row in rows}
                banned -= {token for row in rows for token in row["chosen_ids"]}
                head.grad[[token for token in range(len(head)) if token not in banned]] = 0
            optimizer.step()
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                if teacher == "ema":
                    theirs.copy_(0.7 * theirs + 0.3 * ours)
                if teacher == "snapshot" and step % 2 == 0:
                    theirs.copy_(ours)
    return history


def preference(kind, beta, extra=0.0):
    """DPO's other losses. `extra` is the label smoothing, or the weight of the SFT term."""

    def loss(model, reference, rows):
        terms, chosen_logps = [], []
        for row in rows:
            chats = [[user(row["prompt"]), assistant(row[k])] for k in ("chosen", "rejected")]
            (c, r), (ref_c, ref_r) = (
                [reply_logps(m, x) for x in chats] for m in (model, reference)
            )
            margin = (c - ref_c).sum() - (r - ref_r).sum()
            forms = {
                "hinge": (1 - beta * margin).clamp(min=0),
                "ipo": ((c - ref_c).mean() - (r - ref_r).mean() - 1 / (2 * beta)) ** 2,
                "simpo": F.softplus(0.5 - beta * (c.mean() - r.mean())),
                "smoothed": (1 - extra) * F.softplus(-beta * margin)
                + extra * F.softplus(beta * margin),
                "sft": F.softplus(-beta * margin),
            }
            terms.append(forms[kind])
            chosen_logps.append(c)
        return torch.stack(terms).mean() - extra * (kind == "sft") * torch.cat(chosen_logps).mean()

    return loss


def ppo(folder, steps, rewards, use_gae, kl_weight, passes, temperature, entropy_weight):
    """Train on these (prompt, reply) lists, in groups of 3. Returns the model and its log."""
    model, reference = load_model(folder), load_model(folder)
    critic = torch.nn.Linear(model.config.hidden_size, 1)
    torch.nn.init.zeros_(critic.weight), torch.nn.init.zeros_(critic.bias)
    weights, logs = [*model.parameters(), *critic.parameters()], []
    optimizer = torch.optim.AdamW(weights, 0.003, weight_decay=0)

    def scores(net, prompt, reply):
        hidden = net.model(torch.tensor([prompt + reply[:-1]])).last_hidden_state[0, -len(reply) :]
        policy = torch.distributions.Categorical(logits=net.lm_head(hidden) / temperature)
        return (
            policy.log_prob(torch.tensor(reply)),
            policy.entropy(),
            critic(hidden)[:, 0] * use_gae,
        )

    for samples, earned in zip(steps, torch.tensor(rewards).view(len(steps), -1, 3), strict=True):
        if not use_gae:
            spread = earned.std(1, correction=0, keepdim=True) + 1e-4
            earned = (earned - earned.mean(1, keepdim=True)) / spread
        tokens = []  # for each: old logp, KL, value, advantage
        with torch.no_grad():
            for sample, final in zip(samples, earned.flatten(), strict=True):
                logp, _, values = scores(model, *sample)
                kl, rows = (logp - scores(reference, *sample)[0]) * (kl_weight > 0), []
                advantage, future = 0.0, final
                for t in reversed(range(len(logp))):
                    error = -kl_weight * kl[t] + future - values[t]
                    advantage, future = error + (0.95 if use_gae else 1) * advantage, values[t]
                    rows.insert(0, [logp[t], kl[t], values[t], advantage])
                tokens += rows
        old_logp, kl, old_values, advantages = torch.tensor(tokens).T
        returns = (old_values + advantages) * use_gae
        if use_gae:
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-4)
        for number in range(passes):
            each = [scores(model, *sample) for sample in samples]
            logp, entropy, values = map(torch.cat, zip(*each, strict=True))
            ratio = (logp - old_logp).exp()
            loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            loss = loss + 0.1 * ((values - returns) ** 2).mean() - entropy_weight * entropy.mean()
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
            if number == 0:
                log = dict(loss=loss, grad_norm=norm, kl=kl.mean(), entropy=entropy.mean())
                logs.append({name: value.item() for name, value in log.items()})
            optimizer.step()
    return model, logs
