// llama.cpp's tokens for a text, and its logits at each of them.
//
// Usage: llama_oracle MODEL [ADAPTER] < TEXT > RESULT
// The result is the number of tokens and the tokens, as int32, and then the logits, as float32.
#include <llama.h>
#include <stdio.h>

int main(int count, char** arguments) {
  static char text[1 << 16];
  static llama_token tokens[1 << 12];
  const int size = (int)fread(text, 1, sizeof text, stdin);
  ggml_backend_load_all();
  struct llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  const struct llama_vocab* vocabulary = llama_model_get_vocab(model);
  const int32_t length = llama_tokenize(vocabulary, text, size, tokens, 1 << 12, true, true);

  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = 512;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;
  if (count > 2) {
    struct llama_adapter_lora* adapter = llama_adapter_lora_init(model, arguments[2]);
    float scale = 1;
    if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
  }

  struct llama_batch batch = llama_batch_init(length, 0, 1);
  for (int at = 0; at < length; ++at) {
    batch.token[at] = tokens[at], batch.pos[at] = at, batch.logits[at] = true;
    batch.n_seq_id[at] = 1, batch.seq_id[at][0] = 0;
  }
  batch.n_tokens = length;
  if (llama_decode(context, batch)) return 1;
  fwrite(&length, 4, 1, stdout);
  fwrite(tokens, 4, length, stdout);
  fwrite(llama_get_logits(context), 4 * llama_vocab_n_tokens(vocabulary), length, stdout);
  return 0;
}
