"""Random training programs, in which one rank can be made to differ at one step."""

import random

import torch
from torch import nn

import shardwise as sw
from shardwise._comm import world

STEPS = 6
PLANTS = """
    number integer batch element own_seed extra_draw validation norm skipped_batch loss_weight learning_rate weight
    gradient extra_backward skipped_step other_column
""".split()  # noqa: SIM905
WAYS = ("tensor", "data", "zero1", "zero3", "sequence")


class Program:
    """`run(mesh)` yields named numbers. Without a mesh it runs on one device."""

    def __init__(self, seed):
        choose = random.Random(seed)
        self.seed, self.way = seed, choose.choice(WAYS)
        self.plant, self.step, self.culprit = choose.choice(PLANTS), choose.randrange(STEPS), choose.randrange(2)
        self.dropout, self.activation = choose.choice([0, 0.25]), choose.choice([nn.Tanh, nn.GELU, nn.Softsign])
        self.optimizer = choose.choice([torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
        self.rows, self.clips, self.logs = choose.choice([4, 5]), choose.random() < 0.3, choose.random() < 0.5
        self.forgets = choose.random() < 0.3

    def __repr__(self):
        return f"Program({vars(self)})"

    def _build(self, mesh):
        torch.manual_seed(self.seed)
        layers = [nn.Linear(4, 6), self.activation(), nn.Linear(6, 4), nn.Dropout(self.dropout), nn.LayerNorm(4)]
        model = nn.Sequential(*layers).double()
        if mesh is not None and self.way in ("tensor", "sequence"):
            sw.parallelize(model, mesh, {"0": {"column": "x"}, "2": {"row": "x"}})
        if mesh is not None and self.way == "zero3":
            sw.fully_shard(model, mesh, "x")
        optimizer = self.optimizer(model.parameters(), lr=0.05)
        return model, sw.shard_optimizer(
            optimizer, mesh, "x"
        ) if mesh is not None and self.way == "zero1" else optimizer

    def run(self, mesh, differs=False):
        model, optimizer = self._build(mesh)

        def placed(x):
            return x if mesh is None or self.way == "tensor" else sw.shard_tensor(x, mesh, ["x", None])

        for step in range(STEPS):
            plant = self.plant if differs and step == self.step else None
            if self.forgets and sw.rank() == self.culprit:  # as a rank whose cache is full does
                world.current.plans.clear()
            if plant == "own_seed":
                torch.manual_seed(1)
            if plant == "extra_draw":
                torch.rand(())
            x = torch.randn(self.rows, 4, dtype=torch.float64) + (plant == "batch")
            x[-1, 1] += plant == "element"
            if plant == "skipped_batch":
                continue
            if plant == "validation":
                with torch.no_grad():
                    yield "validation", model(placed(torch.ones_like(x))).square().sum().item()
            if plant == "weight":
                model[4].weight.data.mul_(2)
            if plant == "learning_rate":
                optimizer.param_groups[0]["lr"] /= 2
            output = model(placed(x) * (0.7 if plant == "number" else 1.5) + (2 if plant == "integer" else 1))
            loss = (output[:, int(plant == "other_column")] - 1).square().mean() * (
                2.0 if plant == "loss_weight" else 1.0
            )
            if plant == "norm":
                yield "norm", (output * output).sum().item()
            if self.logs and sw.rank() == self.culprit:
                assert (loss.detach() * 100).exp().log().item() >= 0
            yield step, loss.item()
            if plant == "extra_backward":
                loss.backward(retain_graph=True)
            loss.backward()
            if plant == "gradient":
                model[4].bias.grad.add_(1)
            if self.clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if plant != "skipped_step":
                optimizer.step()
            optimizer.zero_grad()


def check(mesh, seed, plants):
    """Every number that a rank reads is that of its own program on one device. Returns whether the job was stopped."""
    program = Program(seed)
    differs = plants and sw.rank() == program.culprit
    wanted = dict(program.run(None, differs))
    try:
        for name, value in program.run(mesh, differs):
            assert abs(value - wanted[name]) < 1e-6 * (1 + abs(value)), (program, name)
        sw.barrier()
    except RuntimeError as error:
        assert plants, program
        assert "planted.py" in str(error) and "rank 0" in str(error) and "rank 1" in str(error), (program, error)
        return True
    return False
