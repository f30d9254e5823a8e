from unittest import mock


def any_environment():
    """For files that were written on another machine, or with other versions. The tests compare the bits themselves."""
    return mock.patch("dist_repro.startup.environments.changes", return_value={})
