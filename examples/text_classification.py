"""Fine-tunes DistilBERT on a CSV file with the columns text and label, and saves it for Transformers.

Usage: python text_classification.py FILE
"""

import sys

import datasets
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, set_seed

import lockstep

name = "distilbert/distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(name)
table = datasets.Dataset.from_csv(sys.argv[1]).class_encode_column("label")
tokenized = table.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
splits = tokenized.train_test_split(0.2, seed=0)
set_seed(0)  # for the new head
model = AutoModelForSequenceClassification.from_pretrained(
    name, num_labels=table.features["label"].num_classes
)

run = lockstep.fit(
    model,
    splits["train"],
    splits["test"],
    collate_fn=DataCollatorWithPadding(tokenizer),
    nproc=2,
    optimizer="adamw",
    lr=1e-4,
    clip_norm=1,
    global_batch_size=16,
    epochs=2,
)
model.save_pretrained("tuned")
tokenizer.save_pretrained("tuned")
print("accuracy", run.metrics["accuracy"])
