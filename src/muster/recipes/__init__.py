"""Three training jobs, each run as a module: `sft`, `summarize` and `pretrain`."""
