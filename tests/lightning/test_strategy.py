"""Lightning's Trainer and Fabric with `MeshStrategy`, against one device. Each rank runs that one for itself."""

import errno
import os

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from compare import Traffic, assert_same
from ranks import on_mesh
from shardwise.lightning import MeshStrategy

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
PLAN = {"net.0": {"column": "x"}, "net.3": {"row": "x"}}
WAYS = {
    "data": {},
    "zero": {"zero": "x"},
    "found plan": {"tp": "x"},
    "own plan": {"plan": PLAN},
}
pytestmark = [
    pytest.mark.on_host,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


class Regression(lightning.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 8))
        self.rows = torchmetrics.SumMetric()

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, index):
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.rows.update(torch.ones_like(batch[:, 0]))
        self.log_dict({"error": (self.net(batch) - batch).abs().mean(), "rows": self.rows})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def loader(**options):
    rows = torch.randn(11, 8, generator=torch.Generator().manual_seed(1), device="cpu")
    return DataLoader(rows, 3, **options)


def fitted(folder, strategy=None, epochs=1, resume=None, build=Regression, **options):
    torch.manual_seed(0)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, **options}
    if strategy is None:
        options |= {"devices": 1, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        strategy=strategy or "auto",
        max_epochs=epochs,
        default_root_dir=folder,
        gradient_clip_val=0.1,
        accumulate_grad_batches=2,
        **options,
    )
    trainer.fit(build(), loader(shuffle=True), loader(), ckpt_path=resume)
    return trainer


def assert_same_run(got, want):
    # Lightning's own strategies take the module off the GPU when they end.
    assert_same(got.lightning_module.state_dict(), want.lightning_module.to(sw.device()).state_dict(), **CLOSE)
    assert_same(got.callback_metrics, want.callback_metrics, **CLOSE)
    assert got.callback_metrics["rows"] == 11


def in_ci(chosen):
    return [pytest.param(way, marks=() if way == chosen else pytest.mark.slow) for way in WAYS]


def is_sharded(module):
    return isinstance(module.net[0].weight, sw.DistTensor)


@on_mesh((2,))
@pytest.mark.parametrize("way", in_ci("found plan"))
def test_the_trainer_fits_resumes_and_predicts_as_on_one_device(mesh, folder, way):
    first = fitted(folder, MeshStrategy(mesh, **WAYS[way]))
    assert_same_run(first, fitted(folder))
    assert is_sharded(first.lightning_module) == (way != "data")
    saved = first.checkpoint_callback.best_model_path
    plain = Regression.load_from_checkpoint(saved, map_location=sw.device())
    assert_same(first.lightning_module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    got = first.predict(dataloaders=loader(), ckpt_path=saved)
    assert {type(rows) for rows in got} == {torch.Tensor}
    assert_same(got, [plain.eval()(rows.to(sw.device())).detach().cpu() for rows in loader()], **CLOSE)

    another = list(WAYS.values())[list(WAYS).index(way) - 1]
    second = fitted(folder, MeshStrategy(mesh, **another), 2, saved)
    assert_same_run(second, fitted(folder, None, 2, saved))
    for parameter, state in second.optimizers[0].state.items():
        if isinstance(parameter, sw.DistTensor):
            assert state["exp_avg"].placements == parameter.placements


STRATEGIES = {
    "zero 2": {"mesh": {"dp": 2}, "zero": {"stage": 2}},
    "tp": {"mesh": {"tp": 2}, "plan": {"net.0": {"column": "tp"}, "net.3": {"row": "tp"}}, "recompute": ["net"]},
    "cp": {"mesh": {"cp": 2}},
    "auto": "auto",
}


@on_mesh((2,))
@pytest.mark.parametrize(
    "name", ["zero 2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tp", "cp", "auto"))]
)
def test_a_strategy_takes_the_place_of_the_mesh(mesh, folder, name):
    first = fitted(folder, MeshStrategy(strategy=STRATEGIES[name]))
    assert_same_run(first, fitted(folder))
    assert first.strategy.mesh.dim_names == ("pp", "dp", "ep", "cp", "tp")
    saved = first.checkpoint_callback.best_model_path
    second = fitted(folder, MeshStrategy(strategy=STRATEGIES[name]), 2, saved)
    assert_same_run(second, fitted(folder, None, 2, saved))
    if name == "auto":
        with pytest.raises(ValueError, match="Fabric never sees the loss"):
            with_fabric(MeshStrategy(strategy="auto"))
        return
    state = second.optimizers[0].state[second.lightning_module.net[0].weight]
    assert isinstance(state["exp_avg"], sw.DistTensor) == (name != "cp")
    assert_same(with_fabric(MeshStrategy(strategy=STRATEGIES[name])), with_fabric("auto"), **CLOSE)


@pytest.mark.slow
@on_mesh((2, 2))
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_tensor_parallelism_and_zero_together(mesh, folder, precision):
    got = fitted(folder, MeshStrategy(mesh, tp="y", zero="x"), 2, precision=precision)
    want = fitted(folder, None, 2, precision=precision)
    assert_same(got.callback_metrics, want.callback_metrics, rtol=2e-2 if "bf16" in precision else 1e-4, atol=0)
    assert got.lightning_module.net[0].weight.local().numel() == 64 * 8 // 4


@on_mesh((2,))
def test_one_rank_logs_and_writes_and_a_failed_save_keeps_the_file(mesh, folder, monkeypatch):
    saves, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *args, **kwargs: (saves.append(1), save(*args, **kwargs)))
    best = ModelCheckpoint(monitor="error", filename="best", save_last="link")
    trainer = fitted(folder, MeshStrategy(mesh, zero="x"), 2, logger=CSVLogger(folder), callbacks=[best])
    assert bool(saves) == (sw.rank() == 0)
    assert os.listdir(folder / "lightning_logs") == ["version_0"]
    assert sorted(os.listdir(best.dirpath)) == ["best.ckpt", "last.ckpt"]

    def disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError, match="No space left"):
        trainer.save_checkpoint(best.best_model_path)
    monkeypatch.undo()
    trainer.lightning_module.register_buffer("drifted", torch.full((2,), float(sw.rank())))
    with pytest.raises(RuntimeError, match="state_dict.drifted differs between ranks"):
        trainer.save_checkpoint(best.best_model_path)
    assert "drifted" not in torch.load(best.best_model_path)["state_dict"]


@on_mesh((2,))
def test_a_module_on_meta_is_filled_from_a_checkpoint(mesh, folder):
    def empty():
        model = Regression()
        model.net.to("meta")
        return model

    saved = fitted(folder, MeshStrategy(mesh)).checkpoint_callback.best_model_path
    got = fitted(folder, MeshStrategy(mesh, plan=PLAN), 1, saved, empty)
    assert is_sharded(got.lightning_module)
    assert_same(got.lightning_module.state_dict(), torch.load(saved, map_location=sw.device())["state_dict"])
    with pytest.raises(ValueError, match="pass plan= instead"):
        fitted(folder, MeshStrategy(mesh, tp="x"), build=empty)


def with_fabric(strategy, resume=None, save=None):
    torch.manual_seed(0)
    fabric, model = lightning.Fabric(devices=1, strategy=strategy), Regression()
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3))
    state, seen = {"model": model, "optimizer": optimizer, "step": 0}, []
    if resume:
        fabric.load(resume, state)
    for index, batch in enumerate(fabric.setup_dataloaders(loader(shuffle=True))):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss := (model(batch) - batch).square().mean())
        seen += [fabric.all_reduce(loss.detach()), fabric.all_gather(batch)]
        if index % 2:
            seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.1))
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
    if save:
        fabric.save(save, state)
    return seen, state["step"], model.state_dict()


@on_mesh((2,))
@pytest.mark.parametrize("way", in_ci("zero"))
def test_fabric_trains_and_resumes_as_on_one_device(mesh, folder, way):
    saved = folder / "state.ckpt"
    got = with_fabric(MeshStrategy(mesh, **WAYS[way]), save=saved)
    assert_same(got, with_fabric("auto"), **CLOSE)
    assert isinstance(got[2]["net.0.weight"], sw.DistTensor) == (way != "data")
    another = list(WAYS.values())[list(WAYS).index(way) - 1]
    assert_same(with_fabric(MeshStrategy(mesh, **another), saved), with_fabric("auto", saved), **CLOSE)


@on_mesh((2,))
def test_accumulated_gradients_travel_once(mesh, folder):
    trainer = lightning.Trainer(
        strategy=MeshStrategy(mesh), max_epochs=1, accumulate_grad_batches=4, barebones=True, limit_val_batches=0
    )
    sizes = []
    with Traffic() as traffic:
        traffic.collective = lambda event, run: (sizes.append(event.nbytes * (event.kind == "all_reduce")), run())[1]
        trainer.fit(model := Regression(), loader())
    assert 1 <= sum(sizes) / sum(weight.nbytes for weight in model.parameters()) < 1.5


@on_mesh((2,))
def test_mistakes_are_refused_on_every_rank(mesh, folder):
    with pytest.raises(ValueError, match="no dim 'rows' for zero="):
        MeshStrategy(mesh, zero="rows")
    with pytest.raises(ValueError, match="needs all 2 ranks"):
        MeshStrategy(mesh[0])
    with pytest.raises(ValueError, match="cannot follow a strategy with micro-batches"):
        MeshStrategy(strategy={"mesh": {"dp": 2}, "microbatches": 2})
    fabric = lightning.Fabric(strategy=MeshStrategy(mesh))
    fabric.launch()
    with pytest.raises(ValueError, match="differs between its ranks"):
        fabric.all_reduce(torch.tensor(float(sw.rank())))
    with pytest.raises(ValueError, match="DistributedSampler"):
        fabric.setup_dataloaders(loader(sampler=torch.utils.data.DistributedSampler(range(11))))
    assert fabric.broadcast(sw.rank(), src=1) == 1
