"""Sharded training under Lightning, Fabric and the Hugging Face Trainer. Where a host insists on
CUDA, the test lifts that check, and its code runs on the CPU."""

import os
import signal
from functools import partial

import engines
import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from launch import assert_same, under_torchrun
from lightning.pytorch import strategies
from test_lightning import Act, OneScheduler, make_trainer
from test_transformers import Act as TrainerAct
from test_transformers import Scripted, base_model, gpt2, history, lora, make
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from trainer_runs import checkpoints, saved_steps, send

import stepkeep
from stepkeep.lightning import StepkeepCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(folder, item):
    with stepkeep.Reader(folder).open() as checkpoint:
        return checkpoint.read(item, framework="torch")


def assert_sharded_and_equal(folder, other, *items):
    for item in items:
        assert len(list(checkpoints(folder)[-1].path.glob(f"{item}.part-*.safetensors"))) >= 2
        ours, theirs = saved(folder, item), saved(other, item)
        assert_same(ours.get("state", ours), theirs.get("state", theirs))


class DeepSpeedOnCpu(strategies.DeepSpeedStrategy):
    setup_environment = strategies.DDPStrategy.setup_environment
    setup_distributed = strategies.DDPStrategy.setup_distributed

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        return self.initialize(model, optimizer=optimizer, lr_scheduler=lr_scheduler)[:2]

    def _initialize_deepspeed_inference(self, model):
        if not self.zero_stage_3:
            del self.config["zero_optimization"]  # As Lightning's own does.
        self.model, self.optimizers = self.initialize(model)[0], []

    def initialize(self, model, **parts):
        """Without a device's index."""
        return engines.deepspeed.initialize(config=self.config, model=model, **parts)


class FsdpOnCpu(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class Divided(OneScheduler):
    def configure_model(self):
        is_asked = isinstance(self.trainer.strategy, strategies.ModelParallelStrategy)
        if is_asked and not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        """Draws no noise, as what `on_save_checkpoint` adds is rank 0's."""

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + self.global_step, sync_dist=True)

    def test_step(self, batch):
        self.log("output", self.net(torch.ones(4)).sum())

    test_dataloader = OneScheduler.val_dataloader


STRATEGIES = {
    "ModelParallelStrategy": lambda: strategies.ModelParallelStrategy(dist_size(), 1),
    "DeepSpeed stage 2": lambda: DeepSpeedOnCpu(
        stage=2, reduce_bucket_size=100, allgather_bucket_size=100
    ),
    "DeepSpeed stage 3": lambda: DeepSpeedOnCpu(
        stage=3, reduce_bucket_size=100, allgather_bucket_size=100
    ),
    "FSDP": FsdpOnCpu,
}


def dist_size():
    return int(os.environ["WORLD_SIZE"])


def fit_on(ranks, strategy, folder, *callbacks, seed=0, **settings):
    def run(_):
        lightning.seed_everything(seed, verbose=False)
        saver = StepkeepCheckpoint(folder, every_steps=1, mode="sync", **settings)
        options = {
            "strategy": STRATEGIES[strategy](),
            "devices": ranks,
            "accumulate_grad_batches": 1,
        }
        trainer, module = make_trainer([saver, *callbacks], max_epochs=2, **options), Divided()
        trainer.fit(module)

    under_torchrun(ranks, run)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_lightning_job_resumes_exactly_and_on_another_count(tmp_path, strategy):
    fit_on(2, strategy, tmp_path / "unbroken")
    with pytest.raises(AssertionError, match="SIGKILL"):
        fit_on(2, strategy, tmp_path / "run", Act("on_train_batch_end", 5, send(signal.SIGKILL)))
    assert saved_steps(tmp_path / "run")[-1] == 4
    fit_on(2, strategy, tmp_path / "run", seed=1)
    assert_sharded_and_equal(tmp_path / "run", tmp_path / "unbroken", "model", "optimizer")

    fit_on(
        3,
        strategy,
        tmp_path / "next",
        init_from=tmp_path / "run" / "step-00000003",
        on_world_change="reshard",
    )
    assert saved_steps(tmp_path / "next") == [4, 5]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lightning_tests_the_best_of_a_sharded_run(tmp_path, strategy):
    def test_best(_):
        saver = StepkeepCheckpoint(tmp_path, **settings)
        trainer = make_trainer([saver], strategy=STRATEGIES[strategy](), devices=2)
        return trainer.test(Divided(), ckpt_path="best", verbose=False)[0]["output"]

    settings = {"best_metric": "val_loss", "keep_best": 1}
    fit_on(2, strategy, tmp_path, **settings)
    output = under_torchrun(2, test_best)[0]
    plain = Divided().eval()
    plain.load_state_dict(saved(tmp_path / "step-00000003", "model"))
    assert output == pytest.approx(plain.net(torch.ones(4)).sum().item(), rel=1e-5)


def test_fabric_resumes_exactly_under_model_parallelism(tmp_path):
    def run(folder, steps, _):
        def divide(model, mesh):
            return fully_shard(model, mesh=mesh["data_parallel"])

        strategy = lightning.fabric.strategies.ModelParallelStrategy(divide, 2, 1)
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2)
        fabric.launch()
        model = fabric.setup(engines.network(0))
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        with stepkeep.Checkpointer(folder, quiet=True) as saver:
            saver.track(model=model, optimizer=optimizer)
            for step in range(saver.on_train_begin().step + 1, steps + 1):
                optimizer.zero_grad()
                fabric.backward(model(torch.randn(6, 4)).square().mean())
                optimizer.step()
                saver.on_step_end(step)

    for folder, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
        under_torchrun(2, partial(run, tmp_path / folder, steps))
    assert_sharded_and_equal(tmp_path / "run", tmp_path / "unbroken", "model", "optimizer")


def use_fsdp2(trainer):
    """Accelerate would fall back to DDP on a CPU."""
    state = trainer.accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, cpu_ram_efficient_loading=False
    )
    trainer.is_fsdp_enabled = True


def train_on(ranks, engine, folder, settings, *callbacks, **options):
    def run(_):
        stage = {"ZeRO-2": 2, "ZeRO-3": 3}.get(engine)
        automatic = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
        }
        config = stage and engines.zero_config(stage, **automatic)
        trainer = make(folder, *callbacks, ddp_backend="gloo", deepspeed=config, **options)
        if engine == "FSDP2":
            use_fsdp2(trainer)
        trainer.configure_checkpoints(**settings)
        trainer.train()
        dist.barrier()
        return history(trainer)

    return under_torchrun(ranks, run)[0]


@pytest.mark.parametrize("model", [gpt2, lora])
@pytest.mark.parametrize("engine", ["ZeRO-2", "ZeRO-3", "FSDP2"])
def test_a_killed_trainer_resumes_exactly_and_its_export_opens(tmp_path, engine, model):
    settings = {"every_steps": 1, "mode": "sync", "export": "f16"}
    unbroken = train_on(2, engine, tmp_path / "unbroken", settings, model=model)
    with pytest.raises(AssertionError, match="SIGKILL"):
        kill = TrainerAct("on_step_end", 5, send(signal.SIGKILL))
        train_on(2, engine, tmp_path / "run", settings, kill, model=model)
    assert train_on(2, engine, tmp_path / "run", settings, model=model, init=1) == unbroken
    item = "trainable" if model is lora else "model"
    assert_sharded_and_equal(tmp_path / "run", tmp_path / "unbroken", item, "optimizer")

    [export] = (tmp_path / "run" / "exports").iterdir()
    if model is lora:
        opened = peft.PeftModel.from_pretrained(base_model(), export)
    else:
        opened = hf.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    weights, loaded = saved(tmp_path / "run", item), opened.state_dict()
    assert_same(
        {name: loaded[name] for name in weights},
        {name: each.half().float() for name, each in weights.items()},
    )


def test_the_trainer_loads_the_best_into_its_shards_and_goes_on_under_another_engine(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    seen = tmp_path / "best.pt"

    class Look(hf.TrainerCallback):
        def on_train_end(self, *_, model, **__):
            with engines.deepspeed.zero.GatheredParameters(list(model.parameters())):
                if dist.get_rank() == 0:
                    torch.save(model.state_dict(), seen)

    train_on(2, "ZeRO-3", tmp_path / "run", {}, Look(), kind=Scripted, **options)
    assert_same(torch.load(seen), saved(tmp_path / "run" / "step-00000004", "model"))
    settings = {"on_world_change": "reshard"}
    train_on(3, "FSDP2", tmp_path / "run", settings, max_steps=8)
    assert saved_steps(tmp_path / "run")[-1] == 8
