"""Three rates at once, ranked by AUC, on the Wisconsin breast cancer set (Wolberg, Street, Mangasarian)."""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset, random_split

import lockstep

features, labels = (
    torch.tensor(values, dtype=torch.float32) for values in load_breast_cancer(return_X_y=True)
)
train, test = random_split(
    TensorDataset(features, labels[:, None]), [0.7, 0.3], torch.Generator().manual_seed(0)
)
model = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 1))

run = lockstep.fit(
    model,
    train,
    test,
    loss=nn.BCEWithLogitsLoss(),
    metrics=lambda logits, targets: {"auc": roc_auc_score(targets, logits)},
    best_checkpoint_eval_metric="auc",
    early_stopping_patience=5,
    optimizer="adam",
    lr=[1e-4, 1e-3, 1e-2],
    batch_size=32,
    epochs=30,
)
print("auc", roc_auc_score(labels[test.indices], lockstep.predict(model, test)))
