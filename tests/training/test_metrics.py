import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfagcn.training.metrics import loss_and_score, roc_auc
from tests.tolerance import assert_matches


@given(st.lists(st.integers(-3, 3), min_size=1), st.lists(st.integers(-3, 3), min_size=1))
def test_roc_auc_is_the_share_of_ordered_pairs_with_ties_as_half(positives, negatives):
    margins = torch.tensor(positives + negatives).float()
    labels = (torch.arange(len(margins)) < len(positives)).long()
    pairs = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
    logits = torch.stack([torch.ones_like(margins), 1 + margins], dim=1)
    assert roc_auc(logits, labels).item() == pytest.approx(sum(pairs) / len(pairs), abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loss_and_accuracy_have_full_precision_whatever_the_logits_type(device, dtype):
    logits, labels = torch.randn(999, 5).to(dtype), torch.randint(5, (999,))
    loss = torch.nn.functional.cross_entropy(logits.double(), labels)
    expected = torch.stack([loss, (logits.argmax(1) == labels).sum().double() / 999])
    assert_matches(loss_and_score(logits.to(device), labels.to(device), "accuracy"), expected, torch.float32)
