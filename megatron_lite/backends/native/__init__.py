"""Our own decoder, which every parallel layout can split."""
