"""Training libraries give eager's weights inside the context, and nothing falls back."""

import os
import tempfile
import unittest

import accelerate
import lightning
import peft
import transformers

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.distributed.fsdp import fully_shard, MixedPrecisionPolicy
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
)
from torch.testing._internal.common_utils import parametrize


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def dataset():
    return [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 6))]


def assert_same_as_eager(job):
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        compiler = torch.compile(backend="aot_eager")
        with torch.compiler.compiled_autograd(compiler, enabled=enabled):
            results.append(job())
    torch.testing.assert_close(results[1], results[0])
    assert counters["stats"]["unique_graphs"] > 0
    assert counters["compiled_autograd"]["fallbacks"] == 0


def run_trainer(model, device="cpu", **options):
    before = [p.detach().clone() for p in model.to(device).parameters()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=1,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset())
        trainer.train()
    is_ddp = isinstance(
        trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel
    )
    assert is_ddp == dist.is_initialized()
    assert not all(map(torch.equal, before, model.parameters()))
    return list(model.parameters())


def run_fsdp2(use_reentrant):
    """In bfloat16, with checkpoints, and with a first backward that is not synchronized."""
    model, mesh = llama(), dist.init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    for sync in (False, True):
        model.set_requires_gradient_sync(sync)
        tokens = torch.randint(32, (2, 2, 6))[dist.get_rank()]
        model(tokens, labels=tokens).loss.backward()
    return [p.grad.full_tensor() for p in model.parameters()]


def run_rank(rank, store):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    # accelerate wants an address, though the group exists.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="localhost")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for job in (
        lambda: run_trainer(llama(), ddp_backend="gloo"),
        lambda: run_fsdp2(use_reentrant=False),
        lambda: run_fsdp2(use_reentrant=True),
    ):
        torch._dynamo.reset()
        counters.clear()
        assert_same_as_eager(job)
    dist.destroy_process_group()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        return self.layer(batch).tanh().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class TestTrainingLibraries(TestCase):
    def tearDown(self):
        # accelerate keeps one device for the whole process.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        super().tearDown()

    @parametrize("checkpointed", [False, True])
    def test_trainer(self, device, checkpointed):
        assert_same_as_eager(
            lambda: run_trainer(llama(), device, gradient_checkpointing=checkpointed)
        )

    def test_peft(self, device):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)
        assert_same_as_eager(
            lambda: run_trainer(peft.get_peft_model(llama(), config), device)
        )

    def test_lightning(self, device):
        def job():
            model = Regression()
            lightning.Trainer(
                accelerator=torch.device(device).type,
                devices=1,
                max_epochs=1,
                accumulate_grad_batches=2,
                gradient_clip_val=0.1,
                barebones=True,
            ).fit(model, torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2))
            return list(model.parameters())

        assert_same_as_eager(job)

    @onlyCPU
    @unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
    def test_trainer_and_fsdp2_on_two_ranks(self, device):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (f"{folder}/store",), nprocs=2)


instantiate_device_type_tests(
    TestTrainingLibraries, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
