"""Data sets: reading them from files, splitting, generating, describing and saving them."""

from fastfagcn.data.dataset import Dataset, Split
from fastfagcn.data.errors import DataError
from fastfagcn.data.loading import load_dataset
from fastfagcn.data.prepared import save_dataset

__all__ = ["DataError", "Dataset", "Split", "load_dataset", "save_dataset"]
