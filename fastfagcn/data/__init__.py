"""Data sets: reading them from files, splitting, generating, describing and saving them."""

from fastfagcn.data.dataset import Dataset, Split
from fastfagcn.data.errors import DataError, DataWarning
from fastfagcn.data.loading import load_dataset
from fastfagcn.data.prepared import save_dataset

__all__ = ["DataError", "DataWarning", "Dataset", "Split", "load_dataset", "save_dataset"]
