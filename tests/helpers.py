"""Tiny models and data, and a quick way to run a script on several ranks."""

import importlib
import json
import multiprocessing
import os
import runpy
import shlex
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from lib import ranks
from lib.run import parse

ROOT = Path(__file__).parent.parent
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TINY = dict(
    vocab_size=400,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    initializer_range=0.1,
    bos_token_id=0,
    eos_token_id=1,
    pad_token_id=None,
)


def make_tokenizer(template=CHATML, sentencepiece=False):
    """Byte-level with no BOS, like Qwen's, or SentencePiece-style with one, like Llama 2's."""
    core = Tokenizer(models.BPE())
    alphabet = [chr(i) for i in range(10, 127)]
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    if not sentencepiece:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, core.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([(ROOT / "examples/seq.txt").read_text()], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(folder, family="llama", template=CHATML, dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def load_model(folder, **more):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **more)


def script_path(script):
    """ "dpo" is train_dpo.py, and "chat" is chat.py."""
    paths = [ROOT / f"train_{script}.py", ROOT / f"{script}.py"]
    return script if isinstance(script, Path) else next(path for path in paths if path.exists())


def make_config(script, model, *data, flags=""):
    """The settings that the script's own parser gives, for calling lib directly."""
    path = script_path(script)
    argv = [path, "--model", model, "--dtype", "float32"]
    argv += [] if script == "chat" else ["--data", *(data or ["none"])]
    kind = importlib.import_module(path.stem).Config
    return parse(kind, None, [*map(str, argv), *shlex.split(flags)])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@dataclass
class Result:
    codes: list
    output: str
    folder: Path

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").open()]

    @property
    def weights(self):
        return load_file(next(self.folder.glob("*.safetensors")))

    @property
    def gradients(self):
        return torch.load(f"{self.folder}.gradients")

    @property
    def error(self):
        """The one line that a failed run must end with."""
        errors = [line for line in self.output.splitlines() if line.startswith("error: ")]
        assert any(self.codes) and "Traceback" not in self.output and len(errors) == 1, self.output
        return errors[0]


def child(argv, environment, log, prelude):
    os.environ.update(environment)
    os.chdir(environment["PWD"])
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    sys.stdout = sys.stderr = open(log, "a", buffering=1)  # noqa: SIM115
    sys.argv, gradients = argv, []

    def record(optimizer, args, kwargs):
        weights = [w for group in optimizer.param_groups for w in group["params"]]
        gradients.append([ranks.full_tensor(w.grad).clone() for w in weights if w.grad is not None])
        if ranks.rank() == 0 and len(gradients) <= 4:
            torch.save(gradients, environment["GRADIENTS"])

    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(record)
    exec(prelude, {})
    runpy.run_path(argv[0], run_name="__main__")


# Importing torch takes seconds, so each rank is forked from a server that has done it once.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["helpers", "lib.run", "transformers.models.llama.modeling_llama"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(script, model, data, folder, flags="", size=1, ok=True, prelude=""):
    """Run a script as torchrun would. `prelude` is Python for each rank to run first."""
    path = script_path(script)
    argv = [path, "--model", model, "--dtype", "float32"] if model else [path]
    argv += ["--data", data] if data else []
    argv += ["--output-dir", folder] if path.name.startswith("train") else []
    argv += shlex.split(flags)
    environment = {
        "PWD": os.getcwd(),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "CUDA_VISIBLE_DEVICES": "",
        "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
    }
    with tempfile.NamedTemporaryFile("r") as log:
        environment["GRADIENTS"] = f"{folder}.gradients"
        workers = []
        for rank in map(str, range(size)):
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            workers.append(
                FORKS.Process(target=child, args=([*map(str, argv)], own, log.name, prelude))
            )
            workers[-1].start()
        deadline = time.monotonic() + 240
        while any(w.is_alive() for w in workers) and time.monotonic() < deadline:
            time.sleep(0.02)
            if any(w.exitcode for w in workers):
                deadline = min(deadline, time.monotonic() + 2)
        for worker in workers:
            worker.kill()
            worker.join()
        result = Result([w.exitcode for w in workers], log.read(), Path(folder))
    assert not ok or not any(result.codes), result.output
    return result


def at_step(step, statement):
    """A prelude that runs a statement just after the optimiser's `step`th step in this process."""
    return f"""
import itertools, os, signal, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
def hook(optimizer, *unused, taken=itertools.count(1)):
    if next(taken) == {step}:
        {statement}
register_optimizer_step_post_hook(hook)
"""
