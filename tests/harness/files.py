"""Looks at, and damages, run directories."""


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def checkpoints(run_path):
    return sorted(path.name for path in run_path.glob("checkpoints/*"))


def saved_steps(run_path):
    return [int(name[5:]) for name in checkpoints(run_path) if name.startswith("step-")]


def file_of(run_path, step, stem):
    return next((run_path / "checkpoints" / f"step-{step:012d}").glob(f"{stem}*"))


def flip_bit(path, bit=None):
    data = bytearray(path.read_bytes())
    bit = len(data) * 6 if bit is None else bit
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def remove(path):
    path.unlink()
