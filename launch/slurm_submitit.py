"""python launch/slurm_submitit.py LOGS TASKS train.py ARGS...

Submits a script through submitit, which warns of the time limit with SIGUSR2 and then requeues the job. A Run
saves on that signal first.
"""

import runpy
import sys

import submitit


class Script(submitit.helpers.Checkpointable):
    def __call__(self, arguments):
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    logs, tasks, *command = sys.argv[1:]
    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(time=60, ntasks_per_node=int(tasks), signal_delay_s=120, stderr_to_stdout=True)
    print(executor.submit(Script(), command).job_id)
