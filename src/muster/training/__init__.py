"""What the recipes share: process group setup, sharding, checkpoints and the training loop. It runs inside ranks."""
