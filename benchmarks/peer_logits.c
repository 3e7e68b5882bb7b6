/* peer_logits MODEL THREADS TOKENS LOGITS: reads int32 token ids from one file, and writes llama.cpp's float32 logits,
   [tokens, vocab], to another. The logits that llama-perplexity saves will not do: it cuts off the unlikely ones. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) do if (!(condition)) { fputs("failed: " #condition "\n", stderr); return 1; } while (0)

int main(int argc, char **argv) {
    REQUIRE(argc == 5);
    FILE *tokens = fopen(argv[3], "rb"), *logits = fopen(argv[4], "wb");
    REQUIRE(tokens && logits && !fseek(tokens, 0, SEEK_END));
    const size_t count = ftell(tokens) / sizeof(llama_token);
    rewind(tokens);

    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    REQUIRE(model);
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = count;
    settings.n_threads = settings.n_threads_batch = atoi(argv[2]);
    struct llama_context *context = llama_init_from_model(model, settings);
    REQUIRE(context);

    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = fread(batch.token, sizeof(llama_token), count, tokens);
    for (int i = 0; i < batch.n_tokens; i++) {
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    REQUIRE(llama_decode(context, batch) == 0);

    const size_t row = sizeof(float) * llama_vocab_n_tokens(llama_model_get_vocab(model));
    REQUIRE(fwrite(llama_get_logits(context), row, count, logits) == count && !fclose(logits));
}
