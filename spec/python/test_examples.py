"""The scripts in examples/torch, and the manual's Python."""

import gzip
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import assert_same_on_all_ranks, batch, mlp, rank, sgd, weights
from manual import ROOT, snippets

import ddprt.torch
from ddprt.torch._options import Keywords

MANUAL = snippets("docs/pytorch.md")


def torchrun(script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launcher, ROOT / "examples/torch" / script, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=600, env=os.environ | {"OMP_NUM_THREADS": "1"})


def numbers(pattern, output):
    return [float(found.replace(",", "")) for found in re.findall(pattern + r" ([\d.,]*\d)", output)]


def test_the_mlp_learns_under_powersgd(tmp_path):
    whole = Path(os.environ.get("DDPRT_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    for path in whole.glob("*.gz"):
        with gzip.open(path) as file:
            first_images = file.read(16 + 2560 * 784 if "images" in path.name else 8 + 2560)
        (tmp_path / path.name).write_bytes(gzip.compress(first_images, 0))
    output = torchrun("train.py", "--data", tmp_path, "--epochs", 3)
    losses = numbers("loss", output)
    assert losses[2] < 0.6 * losses[0] and numbers("accuracy", output)[0] > 0.65
    factors, biases = 2 * (256 + 784) + 2 * (10 + 256), 256 + 10
    assert numbers("sent", output)[1:] == [20 * 4 * (factors + biases)] * 2


def test_a_tiny_gpt2_learns_under_diloco_and_is_saved(tmp_path, on_ranks):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel

    def make():
        letters = {letter: code for code, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        tokenizer = Tokenizer(models.BPE(letters, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "first")
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=256, n_positions=64, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        GPT2LMHeadModel(config).save_pretrained(tmp_path / "first")

    on_ranks(0, make)
    folders = ["--model", tmp_path / "first", "--save", tmp_path / "tuned"]
    output = torchrun("finetune.py", *folders, "--steps", 22, "--period", 4, "--lr", 3e-3)
    (before,), (after,) = numbers("before:", output), numbers("after:", output)
    assert before > 5.4 and after < 4  # ln 256 is 5.5
    assert 0 < 30 * numbers(", sent", output)[-1] < numbers("would have sent", output)[0]

    def load():
        model = GPT2LMHeadModel.from_pretrained(tmp_path / "tuned")
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
        tokens = tokenizer("there is no time like the present", return_tensors="pt")["input_ids"]
        assert model(tokens, labels=tokens).loss < 4
        assert model.lm_head.weight is model.transformer.wte.weight

    on_ranks(0, load)


def run_snippet(code, folder):
    """In a job as the manual's reader has it. Returns the names that the snippet leaves."""
    os.chdir(folder)
    os.environ["RANK"] = str(rank())
    model, loader = mlp(), [batch(step) for step in range(20)]
    scope = {"os": os, "torch": torch, "ddprt": ddprt, "loss_of": torch.nn.functional.cross_entropy}
    exec(code, scope := scope | {"model": model, "optimizer": sgd(model), "loader": loader})
    return scope


def training_snippets():
    """test_frameworks.py has those for Lightning and Accelerate."""
    for heading, codes in (snippets("README.md") | MANUAL).items():
        if not re.search("Lightning|Accelerate|Recording", heading):
            yield from (pytest.param(code, id=f"{heading} {number}") for number, code in enumerate(codes, 1))


@pytest.mark.parametrize("code", list(training_snippets()))
def test_the_manuals_snippets_train(code, tmp_path, on_ranks):
    (tmp_path / "top1.lua").write_text(re.search("```lua\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])

    def job():
        trained = weights(run_snippet(code, tmp_path)["model"])
        assert_same_on_all_ranks(trained)
        assert (trained - weights(mlp())).abs().max() > 0.01

    on_ranks(2, job)


def test_the_manuals_checkpoint_brings_the_trained_model_back(tmp_path, on_ranks):
    def job():
        first, second = (run_snippet(*MANUAL["Saving and resuming"], tmp_path) for _ in range(2))
        assert (first["done"], second["done"]) == (0, 2)
        assert torch.equal(weights(first["model"]), weights(second["model"]))

    on_ranks(2, job)


def test_gradients_that_the_manuals_snippet_records_can_be_replayed(tmp_path, on_ranks):
    on_ranks(2, lambda: run_snippet(*MANUAL["Recording gradients"], tmp_path))
    command = [Path(os.environ["DDPRT_BUILD"], "ddprt"), "replay", tmp_path / "trace", "--json"]
    summary = json.loads(subprocess.check_output(command, timeout=200))
    assert (summary["ranks"], summary["steps"], summary["parameters"]) == (2, 20, 25 * 48 + 49 * 48 + 49 * 5)


def test_the_manual_has_every_public_name():
    def lacking(names, page):
        code = " ".join(re.findall("`([^`\n]+)`", (ROOT / page).read_text()))
        return {name for name in names if not name.startswith("_") and not re.search(rf"\b{name}\b", code)}

    names = {*Keywords.__annotations__, *vars(ddprt.torch.Sync), *vars(ddprt.torch.HookState)}
    for function in (ddprt.torch.attach, ddprt.torch.comm_hook, ddprt.torch.optimizer):
        names |= set(inspect.signature(function).parameters) - {"keywords"}
    assert lacking(names, "docs/pytorch.md") == set()
    assert lacking(ddprt.torch.__all__, "docs/reference.md") == set()
