import torch
import torchmetrics

from tests.torch.state.test_state import check_resume


def test_metrics_whose_state_dict_is_empty_go_on(tmp_path):
    def build():
        metrics = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})
        results = []

        def update(step):
            metrics.update(torch.rand(2))
            results.append(metrics.compute())

        return {"metrics": metrics, "results": results}, update

    check_resume(tmp_path, build)
