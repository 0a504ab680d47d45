"""Where input files are: local paths, URLs and datasets on the Hugging Face Hub. Start at `locate.py`."""
