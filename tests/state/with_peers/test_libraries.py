"""The objects of pandas and transformers that training changes."""

import pandas as pd
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dist_repro
from tests.state.with_torch.test_structure import holding, is_exact


def table():
    columns = {"weight": [1.0, 2.0], "name": ["a", None], "kind": pd.Categorical(["x", "y"]), "count": [1, None]}
    return pd.DataFrame(columns, index=["one", "two"]).astype({"count": "Int64"})


def reweigh(net, x):
    net.held.loc["two", "weight"] *= 0.9
    net.sums = getattr(net, "sums", 0) + net.held["weight"]
    return x * net.sums["two"]


def test_tables_in_attributes(tmp_path):
    assert is_exact(tmp_path, build=holding(lambda net: table()), inside=reweigh)


def test_a_table_in_a_variable_comes_back_in_place(tmp_path):
    for total in 2, 4:
        dist_repro.init(1)
        frame = table()
        first = id(frame)
        with dist_repro.Run(tmp_path, {}) as run:
            run.resume()
            for _ in run.steps(total):
                frame.loc["one", "weight"] += 1
    pd.testing.assert_frame_equal(frame, table().assign(weight=[5.0, 2.0]))
    assert id(frame) == first


class Distilled(torch.nn.Module):
    def __init__(self, every):
        super().__init__()
        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
        self.llama = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2))
        self.every, self.calls = every, 0

    def forward(self, x):
        self.calls += 1
        self.llama.config.scale = getattr(self.llama.config, "scale", 1) * 0.9
        out = self.llama(x.mul(4).add(4).long(), output_hidden_states=self.calls % self.every == 0)
        return out.logits.mean() * self.llama.config.scale + sum(one.mean() for one in out.hidden_states or ())


@pytest.mark.parametrize("every", [1, 3])
def test_hidden_states_are_there_after_a_resume(tmp_path, every):
    assert is_exact(tmp_path, build=lambda: Distilled(every))
