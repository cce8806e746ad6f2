"""Sends a run's metrics to MLflow's local store, mlflow.db, as they come."""

from typing import Any

import mlflow
import torch
from sklearn.datasets import load_digits
from torch import nn

import lockstep


def send(line: dict[str, Any]) -> None:
    names = line.keys() - {"event", "step", "time"}
    mlflow.log_metrics(
        {f"{line['event']}/{name}": line[name] for name in names if line[name] is not None}, line["step"]
    )


images, labels = load_digits(return_X_y=True)
digits = list(zip(torch.tensor(images / 16, dtype=torch.float32), labels, strict=True))
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
settings: dict[str, Any] = {"optimizer": "adam", "lr": 0.01, "epochs": 5, "validation_fraction": 0.2}

mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run():
    mlflow.log_params(settings)
    run = lockstep.fit(model, digits, on_event=send, **settings)
print("accuracy", run.metrics["accuracy"])
