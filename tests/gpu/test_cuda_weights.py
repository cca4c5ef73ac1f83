"""Frozen weights stay encoded on a GPU, and `snugfit.optim` updates inside backward there."""

import peft
import pytest
import torch
import transformers

import snugfit
from snugfit.recipes import concluding
from snugfit.recipes.host import Host
from snugfit.recipes.job import Optimizer
from snugfit.units import MIB
from snugfit.weights import matrix
from snugfit.weights.tensor import matrix_of
from support.budgets import digest, kernel_written_bytes
from support.jobs import run, weights
from support.processes import in_child
from support.tiny_models import tokenizer, write_chats


@pytest.fixture
def card(cuda_card):
    return cuda_card


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It takes 66 MiB in its file, and twice that in float32."""

    def save():
        torch.manual_seed(0)
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
        config = transformers.LlamaConfig(
            **sizes, num_attention_heads=8, vocab_size=300, tie_word_embeddings=True
        )
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        tokenizer().save_pretrained(folder)

    folder = tmp_path_factory.mktemp("llama")
    in_child(save)
    return folder


def with_lora(network):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(network, config).eval()


def learn(network, device):
    ids = torch.arange(40).view(2, 20).to(device)
    (loss := network(ids, labels=ids).loss).backward()
    return [loss.detach(), *(w.grad for w in network.parameters() if w.requires_grad)]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_loaded_model_moves_there_and_back_and_stays_in_its_file(card, tiny, name):
    card.open()
    matrix._MAX_GPU_VALUES = 1000
    ours = with_lora(snugfit.load(tiny / name, precision="float32")).cuda()
    theirs = with_lora(transformers.AutoModelForCausalLM.from_pretrained(tiny / name)).cuda()
    torch.testing.assert_close(learn(ours, "cuda"), learn(theirs, "cuda"), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for device in ("cuda", "cpu"):
        frozen = [w for w in ours.to(device).parameters() if w.ndim == 2 and not w.requires_grad]
        assert {matrix_of(weight).device.type for weight in frozen} == {device}
    is_tied = ours.get_input_embeddings().weight is ours.get_output_embeddings().weight
    assert is_tied == (name == "gpt2")


def test_weights_that_a_merge_has_widened_move_as_any_others(card, llama):
    def work(step, device):
        network = with_lora(snugfit.load(llama, precision="float32")).to(device).merge_and_unload()
        with torch.no_grad():
            logits = network(torch.arange(40).view(2, 20).to(device)).logits
        weight = network.model.layers[0].mlp.up_proj.weight
        return digest(logits, weight.as_strided([4], [3]), *(w.cpu() for w in network.parameters()))

    card.assert_same_as_plain(work, 64)


def test_on_shared_memory_weights_stream_from_their_file_with_no_writes(mock_card, llama):
    def work(step, device):
        network = with_lora(snugfit.load(llama, precision="float32")).to(device)
        for _ in range(6):  # the plan may be revised as late as the fourth
            written.append(kernel_written_bytes())
            with step():
                results = learn(network, device)
        return digest(*results)

    written = []
    expected = mock_card.plain(work)
    mock_card.open(sharing=False)
    runtime = mock_card.assert_same_as_plain(work, 60, expected, write_limit=0)
    assert runtime._gpu.tiers.fetched_from_drive_bytes > 60 * MIB
    assert runtime._gpu.tiers.file.written_bytes < 12 * MIB  # before the plan has settled
    assert kernel_written_bytes() - written[-1] < MIB // 16  # a read may update a file's inode


@pytest.mark.parametrize(
    "settings",
    [{}, {"full": True, "optimizer": Optimizer.ADAFACTOR_BFLOAT16}],
    ids=["lora", "every weight"],
)
def test_a_language_model_that_does_not_fit_has_the_same_bits(card, llama, tmp_path, settings):
    def trained(name, host):
        concluding._MAX_ANSWER_TOKENS = 1
        run(llama, data, tmp_path / name, host=host, max_steps=3, batch_size=3, **settings)
        return digest(*weights(tmp_path / name).values())

    data = write_chats(tmp_path / "chats.jsonl", 12)
    expected = card.plain(lambda _, device: trained("plain", Host(None, device)))
    with card.tight(72) as runtime:
        assert trained("tight", Host(runtime, card.device)) == expected


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_updates_inside_backward_have_the_bits_of_the_usual_order(card, name):
    def work(step, device, in_backward=False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(750, 750) for _ in range(24))).to(device)
        model[5].weight.data = model[9].weight.data
        optimizer = getattr(snugfit.optim, name)(model.parameters(), in_backward=in_backward)
        for _ in range(3):
            with step():
                model(torch.randn(8, 750).to(device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return digest(*model.parameters())

    card.assert_same_as_plain(lambda *a, **k: work(*a, **k, in_backward=True), 64, card.plain(work))
