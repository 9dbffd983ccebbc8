"""Caption image datasets with small vision-language models."""
