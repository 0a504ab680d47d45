"""Training scripts for the real frameworks, none of which knows of Muster.

Each trains for STEPS steps and prints a digest of its weights. With HOLD, every step from that one on is slowed until
the file `go` exists. With NAN, the last rank's loss is NaN in that step.
"""

import json

from tests.support.harness import wait_until

_COMMON = """
    import hashlib, os, signal, sys, time, torch

    STEPS, HOLD, NAN = (int(os.environ.get(name, default)) for name, default in [("STEPS", 6), ("HOLD", 0), ("NAN", 0)])
    WORKERS = int(os.environ.get("WORKERS", 0))
    MODE = os.environ.get("MODE", "")
    torch.manual_seed(0)
    X = torch.randn(4096, 8)

    def rank():
        return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0

    def last_rank():
        return torch.distributed.get_world_size() - 1 if torch.distributed.is_initialized() else 0

    def loss_of(model, x, step):
        if HOLD and step >= HOLD and not os.path.exists("go"):
            open(f"ready{rank()}", "w").close()
            time.sleep(0.02)
        loss = (model(x) - x.sum(-1, keepdim=True)).pow(2).mean()
        return loss + float("nan") if step == NAN and rank() == last_rank() else loss

    def network():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))

    def finish(model):
        weights = b"".join(each.detach().float().numpy().tobytes() for each in model.parameters())
        print("finished", rank(), hashlib.sha256(weights).hexdigest(), flush=True)
"""

TRAINER = """
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, return_loss=True):
            return {"loss": loss_of(self.net, x, trainer.state.global_step + 1)}

    if MODE == "handler-on-rank-0" and os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, lambda *_: (print("own handler", flush=True), os._exit(0)))
    options = {"never-saves": {"save_strategy": "no"}, "jit": {"enable_jit_checkpoint": True}}.get(MODE, {})
    args = transformers.TrainingArguments(
        "out", use_cpu=True, max_steps=STEPS, gradient_accumulation_steps=2, per_device_train_batch_size=2,
        logging_steps=2, save_steps=100_000, report_to=[], disable_tqdm=True, ddp_find_unused_parameters=False,
        dataloader_num_workers=WORKERS, **options,
    )
    rows = [{"x": x} for x in X]
    trainer = transformers.Trainer(Model(), args, train_dataset=rows, eval_dataset=rows[:8])

    class HoldLastSave(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            open("saving", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.01)

    if MODE == "lingers-late":
        trainer.add_callback(HoldLastSave())
    trainer.train(resume_from_checkpoint=MODE == "resume")
    if MODE.startswith("lingers"):
        open(f"ready{rank()}", "w").close()
        while True:
            pass
    trainer.evaluate()
    finish(trainer.model)
"""

LIGHTNING = """
    import glob
    if os.environ.get("PACKAGE") == "pytorch_lightning":
        import pytorch_lightning as L
    else:
        import lightning.pytorch as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, x, _):
            loss = loss_of(self.net, x, self.global_step + 1)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, x, _):
            self.log("val_loss", self.net(x).pow(2).mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    if MODE == "handler":
        signal.signal(signal.SIGTERM, lambda *_: (print("own handler", flush=True), os._exit(0)))
    options = {"monitor": "val_loss", "filename": "best", "save_last": "link"}
    options = options if MODE == "best" else {"save_on_train_epoch_end": True}
    devices = int(os.environ.get("DEVICES", 2))
    trainer = L.Trainer(
        accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto", max_steps=STEPS, logger=False,
        accumulate_grad_batches=2, enable_progress_bar=False, enable_model_summary=False, val_check_interval=4,
        callbacks=[L.callbacks.ModelCheckpoint("out", **options)],
    )
    loaders = [torch.utils.data.DataLoader(rows, batch_size=2, num_workers=WORKERS) for rows in (X, X[:8])]
    trainer.fit(model := Model(), *loaders, ckpt_path=glob.glob("out/*")[0] if MODE == "resume" else None)
    finish(model)
"""

DEEPSPEED = """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first, for minutes.
    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": STEPS, "warmup_num_steps": 2}},
    }
    if MODE == "pipeline":
        model = deepspeed.PipelineModule(list(network()), num_stages=1, loss_fn=torch.nn.MSELoss())
        engine, *_ = deepspeed.initialize(model=model, config=config)
        batches = ((x, x.sum(-1, keepdim=True)) for x in X.split(2))
        for _ in range(STEPS):
            engine.train_batch(batches)
    else:
        engine, *_ = deepspeed.initialize(model=network(), config=config | {"zero_optimization": {"stage": 1}})
        for index, x in enumerate(X.split(2)[: 2 * STEPS]):
            engine.backward(loss_of(engine, x + rank(), index // 2 + 1))
            engine.step()
    finish(engine.module)
"""

TRL = """
    import datasets, tokenizers, transformers, trl

    words = ["<eos>", *"abcdefgh"]
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<eos>")
    (backend := tokenizers.Tokenizer(model)).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")
    config = transformers.LlamaConfig(
        vocab_size=len(words), hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    rows = datasets.Dataset.from_dict({"text": [" ".join(words[1 + index % 4 :]) for index in range(64)]})
    args = trl.SFTConfig("out", use_cpu=True, bf16=False, max_steps=STEPS, logging_steps=2, report_to=[])
    llama = transformers.LlamaForCausalLM(config)
    trainer = trl.SFTTrainer(llama, args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    finish(trainer.model)
"""


def write(ws, body):
    return ws.write("train.py", _COMMON + body)


def digests(stdout):
    """Each rank's line about its final weights."""
    return sorted(line for line in stdout.splitlines() if line.startswith("finished"))


def top(ws):
    return json.loads(ws.muster("top", "--json").stdout)


def wait_for_training(ws, job, ranks=2):
    ready = [ws.path / f"ready{rank}" for rank in range(ranks)]
    wait_until(lambda: job.poll() is not None or all(path.exists() for path in ready), timeout=120)
    assert job.poll() is None, job.communicate()[1]


def stop(ws, *argv, ranks=2, **env):
    """Runs `muster stop` in the middle of training, and returns the job's stdout and stderr."""
    job = ws.start("muster", *argv, env={"STEPS": "1000", "HOLD": "4", **env})
    wait_for_training(ws, job, ranks)
    ws.muster("stop")
    stdout, stderr = job.communicate(timeout=60)
    assert job.returncode == 143, stderr
    return stdout, stderr
