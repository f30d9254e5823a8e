"""The trainers' main tests, with the oldest releases that we accept."""

import importlib.metadata

import pytest
import torch

from tests.integrations import test_virtual_ranks as virtual
from tests.integrations.test_any_checkpoint import test_hugging_face, test_lightning  # noqa: F401
from tests.integrations.test_lightning_projects import test_a_data_module_with_stock_loaders_resumes  # noqa: F401
from tests.integrations.test_signals import (  # noqa: F401
    test_a_signal_on_an_epochs_last_step_does_not_wait_for_the_evaluation,
)
from tests.integrations.test_trainer_subclasses import (  # noqa: F401
    test_a_subclass_keeps_its_arguments_loader_and_attributes,
    test_callbacks_resume_and_a_new_directory_starts_afresh,
)
from tests.integrations.test_trainers import (  # noqa: F401
    test_accelerate_resumes_inside_an_accumulation,
    test_hugging_face_on_a_stream_passes_over_a_save_that_was_cut_short,
    test_hugging_face_resumes_from_any_step,
    test_lightning_resumes_from_a_save,
    test_lightning_resumes_from_any_batch,
)
from tests.integrations.test_wrapped_loaders import test_each_row_comes_once_in_batches_of_the_same_size  # noqa: F401


@pytest.fixture(autouse=True)
def optimizers_load_on_cpu_ranks(three):
    """transformers 4.57 asks torch for the device "cpu:0", with or without dist_repro."""

    def register():
        torch.serialization.register_package(0, lambda _: None, lambda data, device: data if "cpu" in device else None)

    if not three.run(lambda: any(entry[0] == 0 for entry in torch.serialization._package_registry))[0]:
        three.run(register)


def test_virtual_ranks_give_the_same_bits_on_1_process_and_on_3(launch, tmp_path):
    (one,), several = (virtual.by_process(launch, n, virtual.AS_REAL_RANKS, tmp_path / str(n)) for n in (1, 3))
    assert all(process[name][0] == one[name][0] for process in several for name in virtual.AS_REAL_RANKS)


def test_these_are_the_oldest():
    found = [importlib.metadata.version(name).split(".")[:2] for name in ("transformers", "accelerate", "lightning")]
    assert found == [["4", "57"], ["1", "6"], ["2", "5"]]
