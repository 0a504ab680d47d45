"""Map-style datasets on top of corpora: pretraining samples, prompts, source and target pairs, and packed rows."""
