"""Four ordinary ways to checkpoint, none of which knows of launch beyond its variables.

Each resumes from its latest checkpoint, says so, and ends by saving `final.pt` on rank 0. With an
argument, attempt 0 is slow and never gets to the end, so that a test can take a node away.
"""

import textwrap

_PRELUDE = """
import glob, os, shutil, sys, time, torch, torch.distributed as dist
OUT, STEPS = os.environ["LAUNCH_RUN_DIR"], 40
def pace(step):
    if len(sys.argv) > 1 and os.environ["LAUNCH_ATTEMPT"] == "0":
        time.sleep(600 if step >= STEPS - 2 else 0.25)
def batch(step, rank):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step * 10 + rank))
    return x, x.sum(1, keepdim=True)
def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
def finish(model):
    if os.environ["RANK"] == "0": torch.save(model.state_dict(), f"{OUT}/final.pt")
"""

_SOURCES = {
    # It overwrites its one file in place, in the working directory.
    "torch.save": """
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer, first = torch.optim.Adam(model.parameters()), 0
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt")
            model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
            print("resuming from", first := saved["step"])
        for step in range(first, STEPS):
            x, y = batch(step, dist.get_rank())
            optimizer.zero_grad(), (model(x) - y).square().mean().backward(), optimizer.step()
            if step % 4 == 3 and dist.get_rank() == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step + 1}, "last.pt")
            pace(step)
        finish(model)
    """,
    # Each rank writes a shard, and rank 0 removes old checkpoints.
    "dcp": """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer, first = torch.optim.Adam(model.parameters()), 0
        def state(): return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        if folders := sorted(glob.glob(f"{OUT}/step-*")):
            dcp.load(saved := state(), checkpoint_id=folders[-1])
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
            print("resuming from", first := int(folders[-1][-3:]))
        for step in range(first, STEPS):
            x, y = batch(step, dist.get_rank())
            optimizer.zero_grad(), (model(x) - y).square().mean().backward(), optimizer.step()
            if step % 4 == 3:
                dcp.save(state(), checkpoint_id=f"{OUT}/step-{step + 1:03}")
                if dist.get_rank() == 0:
                    for old in sorted(glob.glob(f"{OUT}/step-*"))[:-2]: shutil.rmtree(old)
            pace(step)
        finish(model)
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()
            def on_train_start(self):
                if self.global_step: print("resuming from", self.global_step)
            def training_step(self, _, index):
                x, y = batch(self.global_step, self.global_rank)
                pace(self.global_step)
                self.log("loss", loss := (self.net(x) - y).square().mean())
                return loss
            def configure_optimizers(self): return torch.optim.Adam(self.parameters())
        saver = lightning.pytorch.callbacks.ModelCheckpoint(f"{OUT}/checkpoints", save_last=True)
        trainer = lightning.Trainer(
            accelerator="cpu", strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]),
            num_nodes=int(os.environ["GROUP_WORLD_SIZE"]), max_epochs=STEPS // 4, callbacks=[saver],
            enable_progress_bar=False, log_every_n_steps=1,
        )
        trainer.fit(model := Model(), torch.utils.data.DataLoader(range(8)), ckpt_path="last")
        finish(model)
    """,
    # Each rank saves its random state into rank 0's folder, and dropout makes that matter.
    "transformers": """
        import transformers
        from transformers.trainer_utils import get_last_checkpoint
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = network()
            def forward(self, x, labels):
                return {"loss": (self.net(torch.nn.functional.dropout(x)) - labels).square().mean()}
        class Pace(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_): pace(state.global_step)
        data = [{"x": x, "labels": y} for step in range(STEPS) for x, y in zip(*batch(step, 0))]
        arguments = transformers.TrainingArguments(
            "out", max_steps=STEPS, save_steps=4, save_total_limit=2, use_cpu=True, report_to=[],
            per_device_train_batch_size=4, ddp_backend="gloo", disable_tqdm=True,
        )
        trainer = transformers.Trainer(model := Model(), arguments, train_dataset=data, callbacks=[Pace])
        if last := os.path.isdir("out") and get_last_checkpoint("out"): print("resuming from", last)
        trainer.train(resume_from_checkpoint=last or None)
        finish(model)
    """,
}  # fmt: skip
TRAINERS = {name: _PRELUDE + textwrap.dedent(source) for name, source in _SOURCES.items()}
