"""Which folders of tests each environment of scripts/test runs. What they import must be installed there.

As a script, it takes an environment and pytest's arguments, and prints those that suit it, each ended by NUL.
It fails if they name tests and none of them belongs there.
"""

import sys
from pathlib import Path

FOLDERS = {
    "torch": {"core", "torch", "backends", "launch", "gallery"},
    "oldest": {"core", "torch"},
    "horovod": {"tensorflow", "backends", "launch", "horovod"},
    "tensorflow": {"core", "tensorflow", "backends", "launch"},
    "slurm": {"slurm"},
    "s3": {"s3"},
    "peers": {"peers"},
}


def foreign_folders(environment):
    return sorted(set().union(*FOLDERS.values()) - FOLDERS.get(environment, set()))


def main(environment, *arguments):
    tests = Path(__file__).resolve().parent
    folders = {}
    for argument in arguments:
        path = Path(argument.partition("::")[0]).resolve()
        if tests in path.parents:
            folders[argument] = path.relative_to(tests).parts[0]
    dropped = {argument for argument, folder in folders.items() if folder in foreign_folders(environment)}
    if dropped and dropped == folders.keys():
        sys.exit(1)
    sys.stdout.write("".join(f"{argument}\0" for argument in arguments if argument not in dropped))


if __name__ == "__main__":
    main(*sys.argv[1:])
