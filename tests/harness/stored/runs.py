"""What the stored runs in tests/fixtures/58d009a have in common.

Each job takes 3 epochs of 5 steps. The release saved it after 7 steps and was stopped after 9. Beside each run is what
the release's unbroken run returned. The jobs compute only with small integers and their halves, so no processor and no
version of a library rounds anything. A change to a job makes its stored run useless.
"""

import json
import shutil
from itertools import zip_longest

import dist_repro
from tests.harness.cli import diff, here
from tests.harness.processes import ROOT
from tests.harness.stored import any_environment

RELEASE = "58d009a"
FOLDER = ROOT / "tests" / "fixtures" / RELEASE
SEED, EPOCHS, SAVED, STOPPED = 5, 3, 7, 9
#: The one warning that a resume may give, on another processor or with other versions.


class Stop(Exception):
    """Leaves the job with only its checkpoint to show for it."""


def copy(name, path):
    return shutil.copytree(FOLDER / name, path)


def unbroken(name):
    """By rank, what the release's unbroken run returned: a record of its `steps`, and its state at the `end`."""
    return json.loads((FOLDER / f"{name}.json").read_text())


def after_the_save(name):
    return [{**result, "steps": result["steps"][SAVED:]} for result in unbroken(name)]


def bits(results):
    """Text that is equal only for the same types and the same bits."""
    return json.dumps(results, sort_keys=True)


def assert_same(results, expected):
    assert len(results) == len(expected)
    for rank, (result, then) in enumerate(zip(results, expected)):
        for one, other in zip_longest([*result["steps"], result["end"]], [*then["steps"], then["end"]]):
            assert bits(one) == bits(other), f"Rank {rank} got {one} where the release got {other}"


def on_ranks(ranks, job, path, **options):
    """Each rank's result, in whatever environment the run was stored."""

    def launch():
        with any_environment():
            return job(path, **options)

    return ranks.run(launch)


def load_whole(name, rank=0):
    """One rank's saved state, from a run directory in which `inspect` finds nothing amiss."""
    done = here("inspect", "--json", FOLDER / name)
    report = json.loads(done.output)
    assert [(found["step"], found["whole"], found["doubt"]) for found in report["checkpoints"]] == [(SAVED, True, None)]
    assert report["trace"]["steps"] >= STOPPED
    return dist_repro.load(FOLDER / name, rank=rank)


def check_resume(name, folder, train, *, traced=True):
    """Check that a stored run goes on as the release's unbroken run did, and that a new run is the same.

    `train(path, **options)` returns each rank's result. The control goes on from the same save with another seed.
    """
    assert_same(train(copy(name, folder / "resumed")), after_the_save(name))
    assert_same(train(folder / "new"), unbroken(name))
    if traced:
        report = diff(folder / "resumed", folder / "new")
        # The trace fingerprints all keys of an optimizer's state, and those depend on the framework's version.
        assert report["verdict"] == "identical" or report["environment"].keys() & {"torch", "keras"}, report
    control = train(copy(name, folder / "control"), seed=SEED + 1, exact=False)
    for other, expected in zip(control, after_the_save(name)):
        assert len(other["steps"]) == len(expected["steps"])
        assert bits(other["end"]) != bits(expected["end"])
