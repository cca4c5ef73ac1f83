import sys

import datasets
import sentence_transformers as st
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

data, out = sys.argv[1:]
pairs = datasets.load_dataset(f"{data}/pairs")
model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
arguments = st.SentenceTransformerTrainingArguments(
    out,
    num_train_epochs=3,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    eval_strategy="epoch",
    save_strategy="epoch",
    dataloader_num_workers=2,
)
st.SentenceTransformerTrainer(
    model, arguments, pairs["train"], pairs["test"], loss=MultipleNegativesRankingLoss(model)
).train()
