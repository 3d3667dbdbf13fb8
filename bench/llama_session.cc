// llama.cpp within the benchmark's own process, so that the two can take turns. Its settings are
// those of llama-bench.
#include <llama.h>

#include <algorithm>

extern "C" llama_context* open_session(const char* path, int threads, int slots, bool flash) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  llama_model* const model = llama_model_load_from_file(path, llama_model_default_params());
  if (!model) return nullptr;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = slots, settings.n_threads = settings.n_threads_batch = threads;
  settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  return llama_init_from_model(model, settings);
}

extern "C" void close_session(llama_context* context) {
  const llama_model* const model = llama_get_model(context);
  llama_free(context);
  llama_model_free(const_cast<llama_model*>(model));
}

// Forgets all but the first `kept` tokens, and adds these, `at_once` at a time.
extern "C" bool run_tokens(llama_context* context, int kept, llama_token* tokens, int count,
                           int at_once) {
  llama_memory_seq_rm(llama_get_memory(context), 0, kept, -1);
  for (int first = 0; first < count; first += at_once) {
    const llama_batch batch = llama_batch_get_one(tokens + first, std::min(at_once, count - first));
    if (llama_decode(context, batch)) return false;
    llama_synchronize(context);
  }
  return true;
}

extern "C" void last_logits(llama_context* context, float* logits, int vocabulary) {
  std::copy_n(llama_get_logits_ith(context, -1), vocabulary, logits);
}
