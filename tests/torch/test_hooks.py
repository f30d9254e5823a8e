import pytest

from tests.harness.processes import python

SCRIPT = """
    import sys, torch, dist_repro

    class Own(torch.optim.RMSprop):
        def step(self):
            super().step()

    made, calls, weight = [], [], torch.nn.Parameter(torch.ones(1))
    actions = {
        "init": lambda: dist_repro.init(1),
        "compile": lambda: torch.compile(lambda x: x + 1, backend="eager")(weight),
        "SGD": lambda: made.append(torch.optim.SGD([weight], lr=0.1)),
    }
    for name in sys.argv[1:]:
        actions[name]()
    for optimizer in (*made, torch.optim.Adam([weight]), torch.optim.RAdam([weight]), Own([weight])):
        optimizer.register_step_post_hook(lambda optimizer, *_: calls.append(type(optimizer).__name__))
        optimizer.step()
    print(f"Called for {calls}.")
"""


@pytest.mark.only_in("oldest")
def test_old_torch_calls_each_optimizers_hooks_once_whenever_the_script_compiles():
    orders = ("init SGD compile", "SGD compile init", "compile SGD init", "SGD compile")
    *ours, stock = (job.finish() for job in [python(SCRIPT, *order.split()) for order in orders])
    assert all("Called for ['SGD', 'Adam', 'RAdam', 'Own']." in output for output in ours)
    assert "Called for ['Own']." in stock
