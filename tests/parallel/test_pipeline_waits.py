"""A rank that needs a stage's values waits for a stage that is slow, and not for one that waits for it."""

import pytest

from jobs import start as start


@pytest.mark.slow
@pytest.mark.parametrize("read", ["weight.sum().item()", "weight.nonzero()"])
def test_a_lone_read_raises_and_slow_ranks_do_not(start, read):
    body = f"""
        start_mesh()
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        sw.Pipeline(model, mesh, "dp")
        weight = model[0].weight
        time.sleep(0 if rank else 3)
        {read}
        time.sleep(3 if rank else 0)  # the record of this rank's wait is still in the store
        sw.barrier()
        say("met")
        {read} if rank else sw.barrier()
    """
    job = start(body)
    assert job.finish() == 1
    assert job.lines == ["met", "met"] and "wait for each other" in job.errors


@pytest.mark.parametrize(
    ("wanted", "ending", "status"),
    [(("weight", "bias"), "", 0), ((), "", 0), (("bias",), "", 1), (("bias",), "sys.exit(0)", 1)],
)
def test_reading_only_some_values_after_the_last_step_fails_the_job(start, wanted, ending, status):
    body = f"""
        start_mesh()
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        pipe = sw.Pipeline(model, mesh, "dp")
        for name, parameter in model[0].named_parameters():
            if pipe.stage == 0 or name in {wanted}:
                parameter.sum().item()
        {ending}
    """
    job = start(body)
    assert (job.finish(), "may be mixed up" in job.errors) == (status, bool(status)), job.errors
