"""What the recipes share: the ranks' world, sharding, checkpoints and the step loop. It runs inside ranks."""
