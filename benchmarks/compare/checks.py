"""The rows of the table. Each gives "exact" if the weights are those of an unbroken run with the same arguments."""

import ast
import functools
import itertools
from pathlib import Path

from benchmarks.compare import job, launching, sharded
from benchmarks.compare.launching import Launch

EPOCH, TOTAL = job.STEPS_PER_EPOCH, job.STEPS_PER_EPOCH * job.EPOCHS
AT_EPOCH_ENDS, MID_EPOCH = Launch(save_every=EPOCH), Launch(save_every=25)
_HERE = Path(__file__).parent


class Checks:
    def __init__(self, contender, scratch):
        self._contender = contender
        self._paths = (Path(scratch, f"{contender}-{number}") for number in itertools.count())
        self._straight = functools.cache(lambda launch: self._expect("finished", next(self._paths), launch).detail)

    def _expect(self, how, path, launch):
        ending = launching.start(self._contender, path, launch)
        if ending.how != how:
            raise RuntimeError(f"{self._contender} should have {how} under {launch}, but {ending.how}: {ending.detail}")
        return ending

    def _resumed(self, path, launch, before):
        ending = launching.start(self._contender, path, launch)
        if ending.how != "finished":
            return {"failed": "error", "hung": "hangs"}[ending.how]
        if len(ending.samples) >= TOTAL:
            return "starts over"
        return "exact" if ending.detail == self._straight(before) else "differs"

    def rerun(self):
        launch, path = AT_EPOCH_ENDS._replace(ranks=3, workers=2), next(self._paths)
        return "exact" if self._expect("finished", path, launch).detail == self._straight(launch) else "differs"

    def resume(self, launch, **changes):
        path = next(self._paths)
        self._expect("killed", path, launch._replace(kill_at=launch.save_every + 3))
        return self._resumed(path, launch._replace(**changes), launch)

    def resharded(self):
        launch = AT_EPOCH_ENDS._replace(ranks=3, sharded=True)
        return self.resume(launch, ranks=2) if self._contender in sharded.TRAINERS else "not run"

    def flipped_bit(self):
        """In a weight of the newer of two checkpoints. "unnoticed" is a run that goes on with that weight."""
        path = next(self._paths)
        sample = self._expect("killed", path, AT_EPOCH_ENDS._replace(kill_at=2 * EPOCH + 3)).samples[2 * EPOCH - 1]
        holders = [file for file in path.rglob("*") if file.is_file() and sample in file.read_bytes()]
        if not holders:
            raise RuntimeError(f"The weights of step {2 * EPOCH} are not in {self._contender}'s checkpoints.")
        for file in holders:
            data = bytearray(file.read_bytes())
            data[data.index(sample) + 2] ^= 0x40
            file.write_bytes(data)
        ending = launching.start(self._contender, path, AT_EPOCH_ENDS)
        if ending.how != "finished":
            return "error"
        if len(ending.samples) == TOTAL - 2 * EPOCH:
            return "unnoticed"
        return "exact" if ending.detail == self._straight(AT_EPOCH_ENDS) else "differs"

    def killed_save(self):
        """The second save is killed inside a write."""
        path = next(self._paths)
        self._expect("killed while writing", path, AT_EPOCH_ENDS._replace(kill_saving_after=EPOCH + 3))
        result = self._resumed(path, AT_EPOCH_ENDS, AT_EPOCH_ENDS)
        return "resumes, differs" if result == "differs" else result

    def lines_added(self):
        """The marked lines, and those of the helpers that they need."""
        source = (_HERE / "contenders" / f"{self._contender}.py").read_text()
        text = (_HERE / "helpers.py").read_text()
        definitions = [node for node in ast.parse(text).body if hasattr(node, "name")]
        helpers = {node.name: ast.get_source_segment(text, node) for node in definitions}
        needed = source
        while found := [name for name in helpers if name in needed]:
            needed += "".join(f"\n{line}  # +" for name in found for line in helpers.pop(name).splitlines() if line)
        return str(sum(line.endswith("# +") for line in needed.splitlines()))


_WITH_WORKERS = MID_EPOCH._replace(workers=2)
ROWS = {
    "Rerun, 3 ranks with workers": Checks.rerun,
    "Resume at an epoch's end": lambda checks: checks.resume(AT_EPOCH_ENDS),
    "Resume in mid-epoch": lambda checks: checks.resume(MID_EPOCH),
    "...with 2 workers": lambda checks: checks.resume(_WITH_WORKERS),
    "...on 3 ranks": lambda checks: checks.resume(MID_EPOCH._replace(ranks=3)),
    "...from 2 workers to 1": lambda checks: checks.resume(_WITH_WORKERS, workers=1),
    "...from 3 processes to 2": lambda checks: checks.resume(MID_EPOCH._replace(ranks=3), ranks=2),
    "With FSDP2, from 3 processes to 2": Checks.resharded,
    "After a flipped bit": Checks.flipped_bit,
    "After a kill during a save": Checks.killed_save,
    "Lines added": Checks.lines_added,
}
