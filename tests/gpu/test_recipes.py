"""`snugfit train`'s recipes under a GPU budget."""

import shutil

from snugfit.recipes.host import Host
from support.jobs import run
from support.processes import in_child
from support.tiny_models import write_table


def test_a_classifier_that_does_not_fit_has_the_same_bits(card, tiny, tmp_path):
    def widen():
        import transformers

        sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 4}
        config = transformers.BertConfig.from_pretrained(model, **sizes)
        transformers.BertModel(config).save_pretrained(model)

    def trained_bytes(name, host):
        run(model, data, tmp_path / name, host=host, max_steps=3, eval_steps=2, batch_size=8)
        return (tmp_path / name / "model/model.safetensors").read_bytes()

    model, data = shutil.copytree(tiny / "bert", tmp_path / "bert"), write_table(tmp_path / "a.csv")
    in_child(widen)
    expected = card.plain(lambda _, device: trained_bytes("plain", Host(None, device)))
    with card.tight(80) as runtime:
        assert trained_bytes("tight", Host(runtime, card.device)) == expected
