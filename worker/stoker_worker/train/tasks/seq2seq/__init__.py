"""The seq2seq task: an encoder-decoder model, trained on pairs of texts."""
