"""Sends a hookloop run to MLflow, as one clean curve over any kills and resumes."""

from hookloop_mlflow._plugin import MLflow

__all__ = ["MLflow"]
