"""The transformer, its heads and tokenizer, and Hugging Face models read into them."""
