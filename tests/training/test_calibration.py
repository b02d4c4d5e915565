"""The columns p_NAME are probabilities."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from bench.accuracy.calibration import calibration_error
from fastfagcn.data import load_dataset
from fastfagcn.training.calibration import calibrate
from fastfagcn.training.metrics import Outputs


@given(st.integers(2, 6), st.floats(0.1, 30), st.floats(0, 3), st.sampled_from(["accuracy", "roc_auc"]))
@settings(max_examples=25)
def test_logits_of_any_scale_and_bias_give_the_true_probabilities(classes, scale, bias, metric):
    torch.manual_seed(0)
    true = 1.5 * torch.randn(8000, classes)
    logits = scale * (true + bias * torch.linspace(0, 1, classes))
    labels = true.softmax(1).multinomial(1).squeeze(1)
    calibration = calibrate(Outputs(logits, labels), metric, np.zeros(classes))
    probabilities = calibration.calibrated(logits).softmax(1)
    assert (probabilities - true.softmax(1)).abs().mean() < 0.03
    assert np.array_equal(calibration.decide(logits), probabilities.argmax(1))


@pytest.mark.parametrize("other", [-50.0, -np.inf])
def test_a_few_right_answers_prove_no_certainty(other):
    labels = torch.arange(10) % 2
    logits = torch.full((10, 2), other).scatter(1, labels[:, None], 0.0)
    scale = calibrate(Outputs(logits, labels), "accuracy", np.zeros(2)).scale
    assert 0.8 < torch.tensor([0, -50 * scale]).softmax(0)[0] < 0.99


@pytest.mark.slow
def test_the_rare_class_of_a_real_graph_keeps_its_rate(data_dir, tmp_path):
    data = load_dataset(data_dir / "reddit_anomaly.npz")
    result = ff.train(data, model="residual", epochs=30, out=tmp_path)
    test = ff.predict(tmp_path, data).query("split == 'test'")
    assert result.runs[0].report.favours_rare and (test["prediction"] == "1").any()
    assert calibration_error(test["p_1"].to_numpy(), data.y[test.index]) < 0.03
