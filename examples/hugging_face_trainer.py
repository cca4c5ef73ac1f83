"""Fine-tunes a text classifier with Hugging Face's Trainer, inside a memory budget.

    python examples/hugging_face_trainer.py --memory 800MiB

Stop it at any time, and the same command goes on from the last checkpoint.
"""

import argparse
import itertools
from pathlib import Path

import transformers

import snugfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--out", default="runs/trainer")
parser.add_argument("--memory", default="800MiB")
options = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model)

VERDICTS = {"dull": 0, "awful": 0, "a mess": 0, "great": 1, "a joy": 1, "superb": 1}
reviews = [
    {"input_ids": tokenizer(f"The {thing} was {verdict}.").input_ids, "labels": VERDICTS[verdict]}
    for thing, verdict in itertools.product(("film", "book", "meal", "trip", "show"), VERDICTS)
]

trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        options.out,
        num_train_epochs=3,
        learning_rate=1e-4,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=True,
    ),
    train_dataset=reviews[:24],
    eval_dataset=reviews[24:],
    processing_class=tokenizer,
)
runtime = snugfit.attach(trainer, memory=options.memory)  # the one line that snugfit needs

can_resume = any(Path(options.out).glob("checkpoint-*/trainer_state.json"))
trainer.train(resume_from_checkpoint=can_resume)
trainer.save_model(f"{options.out}/model")
print(runtime.stats())
