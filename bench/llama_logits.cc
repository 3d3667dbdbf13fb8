// llama.cpp's logits after a prompt, so that bench/llm.py can see that both run the same model.
#include <llama.h>

#include <algorithm>

extern "C" bool last_logits(const char* path, llama_token* prompt, int length, float* logits) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  llama_model* const model = llama_model_load_from_file(path, llama_model_default_params());
  if (!model) return false;
  llama_context* const context = llama_init_from_model(model, llama_context_default_params());
  const bool has_run = context && llama_decode(context, llama_batch_get_one(prompt, length)) == 0;
  if (has_run) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::copy_n(llama_get_logits_ith(context, -1), vocabulary, logits);
  }
  llama_free(context);
  llama_model_free(model);
  return has_run;
}
